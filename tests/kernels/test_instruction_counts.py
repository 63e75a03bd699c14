"""Reading machine code, finding its inner loop, and the bound that the count gives."""

import pytest

from pallas_kernels.gpus import GPUS
from pallas_kernels.launches import LoopWork

pytestmark = pytest.mark.slow  # They need the `offline` dependency group.

# A loop that multiplies, in another; then a longer loop that does not; then padding.
SASS = """
        /*0000*/                   S2R R0, SR_TID.X ;
.L_x_0:
        /*0010*/                   LDG.E.U8 R1, desc[UR4][R2.64] ;
.L_x_1:
        /*0020*/                   LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0030*/                   HMMA.16816.F32.BF16 R8, R4, R12, R8 ;
        /*0040*/               @P0 BRA `(.L_x_1) ;
        /*0050*/                   BRA.U !UP0, `(.L_x_0) ;
.L_x_2:
        /*0060*/                   FADD R0, R0, R1 ;
        /*0070*/                   FADD R0, R0, R1 ;
        /*0080*/                   FADD R0, R0, R1 ;
        /*0090*/              @!P1 BRA `(.L_x_2) ;
        /*00a0*/                   EXIT ;
.L_x_3:
        /*00b0*/                   BRA `(.L_x_3);
        /*00c0*/                   NOP;
"""


def nest_of(instructions):
    from pallas_kernels.offline.machine_code import control_flow
    from pallas_kernels.offline.report import loop_nest

    return loop_nest(control_flow(instructions))


def test_the_inner_loop_is_the_one_that_multiplies():
    from pallas_kernels.offline import nvidia, report

    nest = nest_of(nvidia.parse(SASS))
    assert [len(loop.body) for loop in nest] == [3, 5, 11]
    assert [each.load_bytes for each in nest[1].body] == [1, 16, 0, 0, 0]
    assert report.instructions_per_iteration(nest, ()) == 3
    assert report.instructions_per_iteration(nest, (4, 2)) == 3 + 2 / 4 + 6 / 8


def test_amds_instructions_of_each_length():
    from pallas_kernels.offline import amd

    words = [
        *(0xBE8000FF, 0xBF810000),  # s_mov_b32, with a literal that looks like s_endpgm.
        *(0xDC5C8000, 0x007F0004),  # global_load_dwordx4
        *(0xD3AC0000, 0x00020501, 0xD3AD0C00, 0x04020900),  # v_mfma_scale
        0x02000300,  # v_add_f32
        0xBF85FFF8,  # s_cbranch_scc1, to the load.
        0xBF810000,  # s_endpgm
        0xBF800000,  # s_nop
    ]
    loop, kernel = nest_of(amd.parse(words))
    assert len(kernel.body) == 6
    seen = [each.matrix or each.load_bytes for each in loop.body]
    assert seen == [16, "v_mfma_scale", 0, 0]


def test_an_h100_has_time_for_about_five_instructions_a_weight():
    from pallas_kernels.offline.report import roofline_share

    one_token, h100 = LoopWork(1, 17 / 32, 2), GPUS["h100"]
    allowed = 132 * 128 * 1.98e9 / (3.35e12 / (17 / 32))
    assert roofline_share(2 * allowed, one_token, h100) == pytest.approx(0.5)
    assert roofline_share(4, one_token, h100) == 1
    assert roofline_share(2 * allowed, LoopWork(1, 17 / 32, 2 * 4096), h100) == 1
