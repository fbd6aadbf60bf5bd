"""Drafters that run no model. Most copy tokens, which they find by the hashes of n-grams."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle, islice

from plancha.engine.request import Request
from plancha.engine.speculation.acceptance import GRADES, DraftToken
from plancha.engine.speculation.source import Offer
from plancha.weights.settings import Settings

# Some tokens, and a position among them that follows something like the request's ending.
Occurrence = tuple[Sequence[int], int]

_PLACES = 8  # that are kept for one ending
_KEY_LENGTHS = (6, 2)
_MAX_SHARED_TOKENS = 1 << 18  # the index takes some 300 bytes for each


class ForcedDrafter:
    """What a request's grammar leaves no choice about, such as the rest of a key in JSON."""

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, Sequence[DraftToken]]:
        return {
            request: [DraftToken(token, GRADES - 1) for token in request.constraint.forced]
            for request in offers
            if request.constraint
        }

    def forget(self, request: Request) -> None:
        pass


class _OwnTokens:
    """An index of each request's n-grams. It grows with the request, so no step rereads it."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths
        self._ends: dict[Request, dict[int, tuple[int, ...]]] = {}
        self._indexed: dict[Request, int] = {}

    def occurrences(self, request: Request, length: int) -> list[Occurrence]:
        """The last few of its ending of that length, the latest first."""
        tokens, ends = request.tokens, self._ends.setdefault(request, {})
        for key, end in _keys(tokens, self._lengths, self._indexed.get(request, 0)):
            ends[key] = end, *ends.get(key, ())[: _PLACES - 1]
        self._indexed[request] = len(tokens)
        return [(tokens, end) for end in ends.get(_key(tokens[-length:]), ())]

    def forget(self, request: Request) -> None:
        self._ends.pop(request, None)
        self._indexed.pop(request, None)


class NgramDrafter(_OwnTokens):
    """What followed the last occurrence of the longest ending that has occurred before."""

    def __init__(self, settings: Settings) -> None:
        shortest = settings.size("prompt_lookup_min", min(2, settings.size("prompt_lookup_max", 2)))
        self._longest = longest = settings.size("prompt_lookup_max", max(8, shortest))
        if not shortest <= longest <= 256:
            raise settings.wrong("prompt_lookup_max", "from prompt_lookup_min to 256")
        super().__init__(sorted({shortest, min(2 * shortest, longest), longest}, reverse=True))

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, Sequence[DraftToken]]:
        return {request: self._guess(request, offer.most) for request, offer in offers.items()}

    def _guess(self, request: Request, most: int) -> list[DraftToken]:
        tokens = request.tokens
        for length in self._lengths:
            if places := self.occurrences(request, length):
                _, end = best = max(places, key=lambda at: _match_length(tokens, at, self._longest))
                # Where the copy runs into the request's own end, it is repeating itself.
                following = islice(cycle(tokens[end : end + most]), most)
                return _graded(following, _match_length(tokens, best, GRADES))
        return []


class SuffixDrafter(_OwnTokens):
    """The commonest continuation of the ending, in this request and in earlier replies."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(_KEY_LENGTHS)
        settings = settings.under("suffix_decoding_")
        self._depth = settings.size("max_tree_depth", 24)
        self._factor = settings.number("max_spec_factor", 1)
        self._least_share = settings.get("min_token_prob", float, 0.1)
        self._max_replies = settings.get("max_cached_requests", int, 10_000)
        if self._depth > 256:
            raise settings.wrong("max_tree_depth", "at most 256")
        if not 0 <= self._least_share <= 1:
            raise settings.wrong("min_token_prob", "from 0 to 1")
        self._replies: deque[tuple[bytes, list[int]]] = deque()
        self._shared_tokens = 0
        # By cache root too: timing would otherwise tell one tenant what another was told.
        self._index: dict[tuple[bytes, int], list[Occurrence]] = {}

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, Sequence[DraftToken]]:
        return {request: self._guess(request, offer.most) for request, offer in offers.items()}

    def forget(self, request: Request) -> None:
        reply = request.tokens[request.prompt_length :]
        super().forget(request)
        self._replies.append((request.root, reply))
        self._shared_tokens += len(reply)
        for key, end in _keys(reply, _KEY_LENGTHS):
            places = self._index.setdefault((request.root, key), [])
            places.append((reply, end))
            del places[:-_PLACES]
        while (
            len(self._replies) > max(0, self._max_replies)
            or self._shared_tokens > _MAX_SHARED_TOKENS
        ):
            root, oldest = self._replies.popleft()
            self._shared_tokens -= len(oldest)
            for key in {key for key, _ in _keys(oldest, _KEY_LENGTHS)}:
                places = self._index.pop((root, key), [])
                if kept := [place for place in places if place[0] is not oldest]:
                    self._index[root, key] = kept

    def _guess(self, request: Request, most: int) -> list[DraftToken]:
        text = request.tokens
        for length in _KEY_LENGTHS:
            places = [
                *self.occurrences(request, length),
                *self._index.get((request.root, _key(text[-length:])), ()),
            ]
            if places:
                lengths = [_match_length(text, place, self._depth) for place in places]
                drafts = (
                    self._follow(
                        [p for p, own in zip(places, lengths, strict=True) if own >= least],
                        least,
                        most,
                    )
                    for least in {max(lengths), min(lengths)}
                )
                _, matched, following = max(drafts)
                return _graded(following, matched)
        return []

    def _follow(
        self, places: list[Occurrence], matched: int, most: int
    ) -> tuple[float, int, list[int]]:
        """A draft, after the number of its tokens that the counts expect to be right."""
        count = min(most, int(self._factor * matched))
        rests = [rest for text, end in places if (rest := text[end : end + count])]
        share, score, following = 1.0, 0.0, list[int]()
        while rests:
            [(token, votes)] = Counter(rest[0] for rest in rests).most_common(1)
            if (share := share * votes / len(rests)) < self._least_share:
                break
            score, following = score + share, [*following, token]
            rests = [rest[1:] for rest in rests if rest[0] == token and len(rest) > 1]
        return score, matched, following


def _key(ngram: Sequence[int]) -> int:
    """A collision only spoils a guess."""
    return hash(tuple(ngram))


def _keys(
    tokens: Sequence[int], lengths: Sequence[int], start: int = 0
) -> Iterator[tuple[int, int]]:
    """Each n-gram that ends from `start` on and has a token after it, with that one's position."""
    for length in lengths:
        for end in range(max(length, start), len(tokens)):
            yield _key(tokens[end - length : end]), end


def _match_length(text: Sequence[int], place: Occurrence, most: int) -> int:
    other, end = place
    most = min(most, end, len(text))
    return next((back for back in range(most) if text[-1 - back] != other[end - 1 - back]), most)


def _graded(following: Iterable[int], matched: int) -> list[DraftToken]:
    """Each guess that comes true lengthens the match for the next."""
    return [DraftToken(each, min(matched + at, GRADES) - 1) for at, each in enumerate(following)]
