"""Each end of the peer protocol, against a faulty other end on loopback.

The faulty end sends all that it has to say at once and then stops, so no case waits for a timeout.
"""

import itertools
import math
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

from plancha.kv.page_table import ROOT, page_hash
from plancha.kv.peer_protocol import GREETING, NONCE_BYTES, Channel, Query
from tests.fuzz.file_targets import PROMPT, ask, load, refusal_is_wrong
from tests.fuzz.mutations import damage_bytes, edge, overwrite

KEY = "sixteen letters!"
NONCE = bytes(NONCE_BYTES)
PAGE_TOKENS = 32


def signed(challenge, nonce, messages):
    """The frames of an exchange, whichever end sends them."""
    frames = []
    channel = Channel(SimpleNamespace(sendall=frames.append, settimeout=float), math.inf)
    channel.authenticate(KEY, challenge, nonce)
    for message in messages:
        channel.send(message)
        yield frames.pop()


def damage_frames(rng, frames):
    at = rng.randrange(len(frames))
    size = edge(rng, int.from_bytes(frames[at][:4], "little")) % (1 << 32)
    instead = rng.choice(
        [
            damage_bytes(rng, frames[at]),
            damage_bytes(rng, frames[at]),
            size.to_bytes(4, "little") + frames[at][4:],
            rng.choice(frames),
            b"",
        ]
    )
    return [*frames[:at], instead, *frames[at + 1 :]]


def say_and_listen(link, frames):
    heard = b""
    with suppress(OSError):  # the other end may hang up at the first fault
        for frame in frames:
            link.sendall(frame)
        link.shutdown(socket.SHUT_WR)
        while piece := link.recv(1 << 16):
            heard += piece
    return heard


class Holder:
    """The prompt's true answer and pages."""

    def __init__(self, model, samples):
        self.model, llm = model, load(model)
        self.answer = ask(llm)[1]
        engine = llm._generator.engine
        self.identity = engine.backend.identity()
        self.tokens = tuple(llm._generator.encode(PROMPT, add_special_tokens=True)[:-1])
        self.pages, parent = [], ROOT
        for start in range(0, len(self.tokens), PAGE_TOKENS):
            tokens = self.tokens[start : start + PAGE_TOKENS]
            self.pages.append(engine.cache.pool.lend(parent, tokens, engine.backend.page))
            parent = page_hash(parent, tokens)


class PeerReplies(Holder):
    def run(self, rng):
        how = rng.choice(["greeting", "frames", "frames", "size", "values", "endless"])
        print("in", how)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=self._serve, args=[listener, rng, how], daemon=True).start()
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            with refusal_is_wrong(unless=how == "values"):
                cached, answer = ask(load(self.model, kv_peers=[address], kv_peer_key=KEY))
        if how in ("values", "endless"):
            assert cached == len(self.tokens)
        # A peer that has the key is trusted with what a page holds.
        assert how == "values" or answer == self.answer

    def _serve(self, listener, rng, how):
        with listener.accept()[0] as link:
            if how == "greeting":
                say_and_listen(link, [damage_bytes(rng, GREETING + NONCE)])
                return
            link.sendall(GREETING + NONCE)
            nonce = link.recv(NONCE_BYTES, socket.MSG_WAITALL)
            pages, at = list(self.pages), rng.randrange(len(self.pages))
            if how == "size":
                pages[at] = (pages[at] * 2)[: edge(rng, len(pages[at]))]
            if how == "values":
                pages[at] = rng.choice([overwrite(rng, pages[at]), rng.randbytes(len(pages[at]))])
            ending = itertools.repeat(pages[0]) if how == "endless" else [b""]
            frames = signed(NONCE, nonce, itertools.chain([b""] * 3, pages, ending))
            _, hello, _ = itertools.islice(frames, 3)
            frames = itertools.chain([hello], frames)
            say_and_listen(link, damage_frames(rng, list(frames)) if how == "frames" else frames)


class PeerQueries(Holder):
    def run(self, rng):
        ask(llm := load(self.model, kv_peer_address="127.0.0.1:0", kv_peer_key=KEY))
        address = llm._generator.engine.cache.tiers.address
        query = Query(self.identity, ROOT, self.tokens).pack()
        at = rng.randrange(len(self.tokens))
        other = (*self.tokens[:at], edge(rng, 300) % (1 << 32), *self.tokens[at + 1 :])
        match rng.choice(["frames", "query", "tokens", "long"]):
            case "frames":
                pages = self._fetch(address, query, lambda frames: damage_frames(rng, frames))
            case "query":
                pages = self._fetch(address, damage_bytes(rng, query))
            case "tokens":
                pages = self._fetch(address, Query(self.identity, ROOT, other).pack())
                assert other == self.tokens or len(pages) == at // PAGE_TOKENS
            case "long":
                pages = self._fetch(address, query + b"\xff" * rng.choice([1, 1 << 10, 1 << 25]))
        assert pages == self.pages[: len(pages)]
        assert self._fetch(address, query) == self.pages, "the next query was not answered"

    @staticmethod
    def _fetch(address, query, meddle=list):
        with socket.create_connection(address) as link:
            challenge = link.recv(len(GREETING) + NONCE_BYTES, socket.MSG_WAITALL)[len(GREETING) :]
            hello, _, question = signed(challenge, NONCE, [b"", b"", query])
            heard = say_and_listen(link, meddle([NONCE, hello, question]))
        messages = []
        while heard:
            end = 4 + int.from_bytes(heard[:4], "little")
            messages.append(heard[4:end])
            heard = heard[end + 32 :]
        return messages[1:-1]
