"""From a body's text or messages to choices. Every protocol comes through here."""

from collections.abc import Sequence
from itertools import chain, tee
from typing import Any, cast

from plancha.address import Address
from plancha.engine.inputs import RequestSpec
from plancha.engine.params import SamplingParams, logprob_count
from plancha.errors import RequestError, brief, naming_index
from plancha.server.protocols.schemas import ChatBody, Conversation, GenerationBody
from plancha.server.protocols.truncation import encode_all
from plancha.server.request_record import current
from plancha.server.service import Service
from plancha.text.beams import CANDIDATES_PER_BEAM
from plancha.text.choice import Choice
from plancha.text.images import illustrated
from plancha.text.template import ChatTemplate
from plancha.text.tools import Function, ReplyForm, read_functions
from plancha.text.truncation import Prompt

MAX_SEQUENCES = 1024  # prompts times n
MAX_MESSAGES = 16_384

# What beam search would have to leave out, as it ranks by the model's own logprobs.
_NOT_WITH_BEAMS = (
    "allowed_token_ids",
    "bad_words",
    "frequency_penalty",
    "logit_bias",
    "logprob_token_ids",
    "min_tokens",
    "presence_penalty",
    "structured_outputs",
)


def list_prompts(
    prompt: object, field: str, copies: int = 1, most: int = MAX_SEQUENCES
) -> list[Any]:
    if not isinstance(prompt, str | list):
        raise RequestError(f"{field} must be text, token ids, or a list of either", field)
    is_batch = (
        isinstance(prompt, list) and prompt and all(isinstance(p, str | list) for p in prompt)
    )
    prompts = list(prompt) if is_batch else [prompt]
    if len(prompts) * copies > most:
        raise RequestError(
            f"{len(prompts)} prompts times n={copies} is over {most} sequences", field
        )
    return prompts


def prepare_all(
    service: Service,
    body: GenerationBody,
    prompts: Sequence[str | list[int]],
    params: SamplingParams,
    form: ReplyForm | None = None,
) -> list[tuple[Prompt, list[Choice]]]:
    if body.use_beam_search:
        _check_beams(service, body, params, form)
    adapter, transfer = service.adapter(body.model), body.kv_transfer_params
    output = 1 if params.max_tokens is None else params.max_tokens
    # Each is encoded as it is asked for, so that a bad one is refused before the rest are read.
    spec = RequestSpec(params, adapter, current().account.salt(body.cache_salt), body.priority)
    with naming_index(len(prompts) > 1) as numbered:
        encoded, kept = tee(
            encode_all(service, body, numbered(prompts), output=output, copies=params.n)
        )
        groups = service.generator.prepare_all((each.tokens for each in encoded), spec, form)
    for choice in chain.from_iterable(groups):
        choice.request.is_handed_on = bool(transfer.do_remote_decode)
        if transfer.remote_host and transfer.remote_port:
            choice.request.source = Address(transfer.remote_host, transfer.remote_port)
    return list(zip(kept, groups, strict=True))


def prepare(
    service: Service,
    body: GenerationBody,
    prompt: str | list[int],
    params: SamplingParams,
    form: ReplyForm | None = None,
) -> list[Choice]:
    [(_, choices)] = prepare_all(service, body, [prompt], params, form)
    return choices


def render(service: Service, body: Conversation) -> tuple[ChatTemplate, str]:
    if (count := len(body.messages)) > MAX_MESSAGES:
        raise RequestError(
            f"there are {count} messages, and the limit is {MAX_MESSAGES}", "messages"
        )
    template, options = service.generator.template, service.options
    variables = {**options.default_chat_template_kwargs}
    if body.chat_template is not None:
        if not options.trust_request_chat_template:
            raise RequestError("chat_template needs --trust-request-chat-template", "chat_template")
        template = template.changed(body.chat_template)
    template = template.suited_to(body.tools)
    if body.reasoning_effort:
        effort = options.reasoning_effort_map.get(body.reasoning_effort, body.reasoning_effort)
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if body.documents:
        template.check_uses("documents")
        variables["documents"] = body.documents
    read_functions(body.tools or ())
    mark_images(service, body)
    text = template.render(
        body.messages,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=body.tools,
        chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
    )
    return template, illustrated(text, body.pictures)


def mark_images(service: Service, body: Conversation) -> None:
    body.messages = cast(list[Any], service.generator.mark_images(body.messages, body.pictures))


def chat_prompt(service: Service, body: ChatBody) -> tuple[ChatTemplate, str]:
    template, text = render(service, body)
    if body.pictures:  # a proxy's tokens would have only the images' places
        body.kv_transfer_params.prompt_token_ids = None
    if tokens := body.kv_transfer_params.prompt_token_ids:
        engine = service.generator.engine
        fitting = engine.inputs.checked_ids(tokens[-engine.max_model_len :], "kv_transfer_params")
        text = service.generator.tokenizer.decode(fitting)
    return template, text


def prepare_chat(
    service: Service, body: ChatBody, offered: Sequence[dict[str, Any]] | None = None
) -> list[Choice]:
    """A chat's choices. `offered` are the callable tools, if not those that the template lists."""
    service.generator.check_generates()
    engine = service.generator.engine
    logprob_count("top_logprobs", body.top_logprobs, engine.vocab_size, engine.inputs.max_logprobs)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    overrides = {"logprobs": body.top_logprobs if body.logprobs else None}
    if body.max_completion_tokens is not None:
        overrides["max_tokens"] = body.max_completion_tokens
    params = body.sampling_params({"max_tokens": None} | service.generator.defaults, **overrides)
    if params.max_tokens == 0:
        raise RequestError("max_tokens must be at least 1", "max_tokens")

    template, prompt = chat_prompt(service, body)
    tools = (body.tools or ()) if offered is None else offered
    functions, must_call = _callable(tools, body.tool_choice)
    continued = body.messages[-1] if body.continue_final_message else None
    form = ReplyForm(
        dialect=template.dialect,
        start=template.where_reply_starts(prompt, continued),
        thinking_budget=None if body.thinking_token_budget == -1 else body.thinking_token_budget,
        functions=functions,
        must_call=must_call,
        parallel=body.parallel_tool_calls and not body.names_one_tool,
    )
    return prepare(service, body, body.kv_transfer_params.prompt_token_ids or prompt, params, form)


def _callable(tools: Sequence[dict[str, Any]], choice: object) -> tuple[dict[str, Function], bool]:
    """The functions that may be called, and whether one must be."""
    functions = read_functions(tools)
    match choice:
        case "none":
            return {}, False
        case None | "auto":
            return functions, False
        case "required":
            names, mode = list(functions), "required"
        case {"function": {"name": str(name)}}:
            names, mode = [name], "required"
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}} if all(
            isinstance(each, dict) for each in allowed
        ):
            names = list(read_functions(allowed))
        case _:
            raise RequestError(f"tool_choice cannot be {brief(choice)}", "tool_choice")
    if not names or set(names) - functions.keys():
        raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return {name: functions[name] for name in names}, mode == "required"


def _check_beams(
    service: Service, body: GenerationBody, params: SamplingParams, form: ReplyForm | None
) -> None:
    clashes = [name for name in _NOT_WITH_BEAMS if getattr(params, name)]
    clashes += ["prompt_logprobs"] * (params.prompt_logprobs is not None)
    clashes += ["repetition_penalty"] * (body.repetition_penalty not in (None, 1))
    if form and (form.constrains_calls or form.thinking_budget is not None):
        clashes.append("strict or required tools, or a thinking budget")
    most = service.generator.engine.inputs.max_logprobs // CANDIDATES_PER_BEAM
    if params.n > most or params.max_tokens == 0:
        clashes.append(f"n above {most}, which is half of --max-logprobs, or max_tokens of 0")
    if (policy := service.generator.engine.cache.config.kv_policy) != "full":
        clashes.append(f"--kv-policy {policy}")
    if clashes:
        raise RequestError(f"beam search cannot be used with {clashes[0]}", "use_beam_search")
