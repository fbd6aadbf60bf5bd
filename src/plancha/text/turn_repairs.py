"""Repairs of messages' roles, order and content."""

from collections.abc import Callable
from itertools import groupby

from plancha.text.conversation import Conversation, has_calls, is_answer, joined
from plancha.text.messages import REASONING_KEYS, Turn

_INSTRUCTING = ("system", "developer")


def developer_as_system(chat: Conversation) -> None:
    for message in chat.messages:
        if message["role"] == "developer":
            message["role"] = "system"


def unknown_roles_as_user(chat: Conversation) -> None:
    unknown = {each["role"] for each in chat.messages} - {
        *_INSTRUCTING,
        "user",
        "assistant",
        "tool",
    }
    unknown = {role for role in unknown if f'"{role}"' not in chat.source.replace("'", '"')}
    for message in chat.messages:
        if (role := message["role"]) in unknown:
            message |= {"role": "user", "content": f"{role}: {message['content']}"}


def merge_answers(chat: Conversation) -> None:
    _merge(chat, is_answer)


def merge_assistant_turns(chat: Conversation) -> None:
    _merge(chat, lambda message: message["role"] == "assistant")


def merge_opening_instructions(chat: Conversation) -> None:
    if count := _opening_instructions(chat):
        chat.messages[:count] = [joined(chat.messages[:count])]


def later_instructions_as_user(chat: Conversation) -> None:
    _instructions_as_user(chat.messages[_opening_instructions(chat) :])


def instructions_as_user(chat: Conversation) -> None:
    _instructions_as_user(chat.messages)


def instructions_as_user_unless_asked(chat: Conversation) -> None:
    """Make instructions user turns if no user speaks last, or Mistral Nemo would drop them."""
    if chat.messages[-1]["role"] != "user":
        instructions_as_user(chat)


def give_question(chat: Conversation) -> None:
    if all(message["role"] != "user" for message in chat.messages):
        chat.messages.insert(_opening_instructions(chat), {"role": "user", "content": ""})


def start_with_user(chat: Conversation) -> None:
    count = _opening_instructions(chat)
    if count < len(chat.messages) and chat.messages[count]["role"] != "user":
        chat.messages.insert(count, {"role": "user", "content": ""})


def merge_user_turns(chat: Conversation) -> None:
    _merge(chat, lambda message: message["role"] == "user")


def take_turns(chat: Conversation) -> None:
    """Add empty turns for templates that want roles to alternate, calls and results apart."""
    turns, last = [], "assistant"
    for message in chat.messages:
        if (role := message["role"]) == "user" or is_answer(message):
            if role == last:
                turns.append({"role": "assistant" if role == "user" else "user", "content": ""})
            last = role
        turns.append(message)
    chat.messages = turns


def fill_empty_turns(chat: Conversation) -> None:
    for message in chat.messages:
        if not (message["content"] or has_calls(message)):
            message["content"] = " "


def give_reasoning(chat: Conversation) -> None:
    for message in chat.messages:
        if message["role"] == "assistant":
            message.setdefault("reasoning_content", "")


def break_markers(chat: Conversation) -> None:
    """Put a space in each `<|`, as gpt-oss's template refuses a message that quotes its markers."""
    for message in chat.messages:
        for key in message.keys() & {"content", "thinking", *REASONING_KEYS}:
            message[key] = str(message[key]).replace("<|", "< |")


def content_as_parts(chat: Conversation) -> None:
    for message in chat.messages:
        if message["content"] is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]


def variables_in_parts(chat: Conversation) -> None:
    """Copy the variables into each question's parts, where TranslateGemma's template looks."""
    for message in chat.messages:
        if message["role"] == "user":
            message["content"] = [{**chat.variables, "type": "text", "text": message["content"]}]


def _opening_instructions(chat: Conversation) -> int:
    others = (at for at, each in enumerate(chat.messages) if each["role"] not in _INSTRUCTING)
    return next(others, len(chat.messages))


def _instructions_as_user(messages: list[Turn]) -> None:
    for message in messages:
        if message["role"] in _INSTRUCTING:
            message["role"] = "user"


def _merge(chat: Conversation, is_joined: Callable[[Turn], bool]) -> None:
    runs = groupby(chat.messages, lambda each: is_joined(each) or id(each))
    chat.messages = [joined(list(run)) for _, run in runs]
