"""The routes that need only the tokenizer and the template."""

from flashjax.inputs.chat import ChatPrompt
from flashjax.inputs.detokenizer import decode_pieces
from serving.errors import ApiError
from serving.protocols.chat import ChatHandler
from serving.protocols.json_writer import Lazy, LazyText
from serving.protocols.media import Media
from serving.protocols.messages import MessagesHandler
from serving.protocols.schemas import ChatBody, DetokenizeBody, MessagesBody, Object, TokenizeBody
from serving.protocols.served_model import ServedModel


def tokenize(served: ServedModel, content: Object) -> Object:
    body = TokenizeBody.read(content)
    served.name_for(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "give either prompt or messages")
    if body.prompt is not None:
        ids = served.inputs.encode(body.prompt, body.add_special_tokens)
    else:
        chat = {name: value for name, value in content.items() if name != "return_token_strs"}
        ids = _expanded(served, ChatHandler.render(served, ChatBody.read(chat)))
    return {
        "count": len(ids),
        "max_model_len": served.inputs.max_model_len,
        "tokens": Lazy(ids),
        "token_strs": Lazy(map(served.tokenizer.id_to_token, ids))
        if body.return_token_strs
        else None,
    }


def detokenize(served: ServedModel, content: Object) -> Object:
    body = DetokenizeBody.read(content)
    served.name_for(body.model)
    served.inputs.config.check_token_ids("tokens", body.tokens)
    return {"prompt": LazyText(decode_pieces(served.vocabulary, body.tokens))}


def count_tokens(served: ServedModel, content: Object) -> Object:
    body = MessagesBody.read(content)
    served.name_for(body.model)
    return {"input_tokens": len(_expanded(served, MessagesHandler.render(served, body)))}


def tokenizer_info(served: ServedModel) -> Object:
    config, name_of = served.inputs.config, served.tokenizer.id_to_token
    end = name_of(config.eos_token_id[0])
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": name_of(config.bos_token_id),
        "eos_token": end,
        "pad_token": end,
        "model_max_length": served.inputs.max_model_len,
        "chat_template": None,  # The template is a program, and has no Jinja form.
    }


def _expanded(served: ServedModel, prompt: ChatPrompt) -> list[int]:
    images = Media(served.settings).load(prompt.images)
    return served.inputs.expand(prompt.token_ids, images, "the prompt")[0]
