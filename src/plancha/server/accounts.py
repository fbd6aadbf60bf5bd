"""Whose a request is, and what that key may use."""

import asyncio
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from plancha.engine.inputs import Salt
from plancha.files import user_path
from plancha.kv.sequence import Client
from plancha.server.config import ServerConfig
from plancha.server.errors import RateLimitError
from plancha.server.keys import Key, digest, read_keys
from plancha.text.choice import Choice
from plancha.weights.catalog import matching

# Whoever has an --api-key, or anyone if there are no keys.
_NAMELESS = Key.model_construct(name="", sha256=[], admin=True)
# So that one key's flood of long prompts leaves threads to tokenize the others'.
_MAX_HELPERS = 8


@dataclass(eq=False)
class Usage:
    """One request's tokens."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0


class Account:
    """A key, and what it has lately used. It lasts through a reload, and belongs to the loop."""

    def __init__(self, key: Key = _NAMELESS, *, shares_cache: bool = True) -> None:
        self.key = key
        self.requests = 0
        self.helpers: AbstractAsyncContextManager[None] = (
            asyncio.Semaphore(_MAX_HELPERS) if key.name else nullcontext()
        )
        self._shares_cache = shares_cache
        self._running: dict[Usage, Sequence[Choice]] = {}
        # A leaky bucket, which a minute empties if it is full.
        self._spent, self._settled = 0.0, time.monotonic()

    @property
    def client(self) -> Client:
        return Client(self.key.name, self.key.weight)

    def salt(self, given: str) -> Salt:
        return given if self._shares_cache else (self.key.name, given)

    def may_use(self, names: Iterable[str]) -> bool:
        """Whether it may use a model that has these names."""
        allowed = self.key.models
        return allowed is None or any(matching(name, allowed) for name in names)

    def check_admin(self) -> None:
        if not self.key.admin:
            raise HTTPException(403, "this needs a key that was added with --admin")

    @contextmanager
    def request(self) -> Iterator[None]:
        """Count it among those at once, or refuse it before any work is done."""
        if (most := self.key.concurrency) and self.requests >= most:
            raise RateLimitError(f"this key already has its limit of {most} requests at once", 1)
        self._check_tokens(1)
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextmanager
    def charge(self, usage: Usage, choices: Sequence[Choice]) -> Iterator[None]:
        """Prompts must fit the limit. Output may overdraw it, so that no answer is cut short."""
        prompts = {id(each.request.prompt_scores): each for each in reversed(choices)}.values()
        self._check_tokens(tokens := sum(each.request.prompt_length for each in prompts))
        usage.prompt, self._running[usage] = tokens, choices
        self._spent += tokens
        try:
            yield
        finally:
            usage.cached = sum(each.cached_tokens for each in prompts)
            self._charge_output(usage, self._running.pop(usage))

    def headers(self) -> dict[str, str]:
        """OpenAI's, but that requests are counted at once, and not by the minute."""
        values: dict[str, object] = {}
        if most := self.key.concurrency:
            values |= {"limit-requests": most, "remaining-requests": max(0, most - self.requests)}
        if limit := self.key.tokens_per_minute:
            self._settle()
            values |= {
                "limit-tokens": limit,
                "remaining-tokens": max(0, int(limit - self._spent)),
                "reset-tokens": f"{math.ceil(self._spent / limit * 60)}s",
            }
        return {f"x-ratelimit-{name}": str(value) for name, value in values.items()}

    def _check_tokens(self, tokens: int) -> None:
        if not (limit := self.key.tokens_per_minute):
            self._spent = 0  # or a limit that a reload brings would find it deep in debt
            return
        self._settle()
        about = f"this key's limit of {limit} tokens a minute"
        if tokens > limit:
            raise RateLimitError(f"the request has {tokens} tokens, over {about}", None)
        if (excess := self._spent + tokens - limit) > 0:
            seconds = math.ceil(excess / limit * 60)
            raise RateLimitError(f"{about} is used up; try again in {seconds} s", seconds)

    def _settle(self) -> None:
        self._leak()
        for usage, choices in self._running.items():
            self._charge_output(usage, choices)

    def _charge_output(self, usage: Usage, choices: Sequence[Choice]) -> None:
        generated = sum(each.generated for each in choices)
        self._leak()
        self._spent += generated - usage.generated
        usage.generated = generated

    def _leak(self) -> None:
        before, self._settled = self._settled, time.monotonic()
        leaked = (self._settled - before) / 60 * (self.key.tokens_per_minute or 0)
        self._spent = max(0, self._spent - leaked)


class Accounts:
    def __init__(self, options: ServerConfig) -> None:
        self.needs_key = bool(options.api_key or options.keys_file)
        self.by_name = {"": Account()}
        self._options = options
        self._by_digest: dict[str, Account] = {}
        self.reload()

    def reload(self) -> None:
        """If the file is bad, nothing changes."""
        options, nameless = self._options, self.by_name[""]
        accounts = {"": nameless}
        for key in read_keys(user_path(options.keys_file)) if options.keys_file else ():
            new = Account(key, shares_cache=options.share_prefix_cache)
            accounts[key.name] = self.by_name.get(key.name, new)
            accounts[key.name].key = key
        self.by_name = accounts
        self._by_digest = {digest(each.encode()): nameless for each in options.api_key} | {
            each: account for account in accounts.values() for each in account.key.sha256
        }

    def identify(self, headers: Mapping[str, str]) -> Account:
        """It is hashes that are compared, so the time taken says nothing about a key."""
        if not self.needs_key:
            return self.by_name[""]
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for secret in token.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", ""):
            if secret and (found := self._by_digest.get(digest(secret.encode("latin-1")))):
                return found
        message = "Unauthorized: the API key is missing or wrong"
        raise HTTPException(401, message, {"www-authenticate": "Bearer"})

    def named(self, name: str) -> Account:
        if name not in self.by_name:
            raise HTTPException(401, "the key has been revoked")
        return self.by_name[name]
