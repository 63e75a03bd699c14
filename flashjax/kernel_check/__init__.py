"""Each operation as a case with random operands, and the check of its kernel on this device."""
