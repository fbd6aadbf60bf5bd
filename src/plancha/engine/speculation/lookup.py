"""Drafters that copy from text already seen. Tokens are held as characters, for str's searches."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice

from plancha.engine.request import Request
from plancha.engine.speculation.acceptance import GRADES, DraftToken
from plancha.engine.speculation.speculator import Offer
from plancha.weights.settings import Settings

# A text, and a place in it that follows something like the request's ending.
Occurrence = tuple[str, int]

_PLACES = 8  # that are kept or sought for one ending
_KEY_LENGTHS = (6, 2)
_MAX_SHARED_TOKENS = 1 << 18  # the index takes some 300 bytes for each


class _Texts:
    def __init__(self) -> None:
        self._texts: dict[Request, str] = {}

    def text(self, request: Request) -> str:
        text = self._texts.get(request, "")
        self._texts[request] = text = text + "".join(map(chr, request.tokens[len(text) :]))
        return text

    def forget(self, request: Request) -> None:
        self._texts.pop(request, None)


class NgramDrafter(_Texts):
    """What followed the last occurrence of the longest ending that has occurred before."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        shortest = settings.size("prompt_lookup_min", min(2, settings.size("prompt_lookup_max", 2)))
        longest = settings.size("prompt_lookup_max", max(8, shortest))
        if not shortest <= longest <= 256:
            raise settings.wrong("prompt_lookup_max", "from prompt_lookup_min to 256")
        self._lengths = range(shortest, longest + 1)

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, Sequence[DraftToken]]:
        return {
            request: self._guess(self.text(request), offer.most)
            for request, offer in offers.items()
        }

    def _guess(self, text: str, most: int) -> list[DraftToken]:
        end = 0
        for length in self._lengths:
            if (at := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            end = at + length
        if not end:
            return []
        # Where the copy runs into the text's own end, the text is repeating itself.
        following = islice(cycle(text[end : end + most]), most)
        return _graded("".join(following), _match_length(text, (text, end), GRADES))


class SuffixDrafter(_Texts):
    """The commonest continuation of the ending, in this request and in earlier replies."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        settings = settings.under("suffix_decoding_")
        self._depth = settings.size("max_tree_depth", 24)
        self._factor = settings.number("max_spec_factor", 1)
        self._least_share = settings.get("min_token_prob", float, 0.1)
        self._max_replies = settings.get("max_cached_requests", int, 10_000)
        if self._depth > 256:
            raise settings.wrong("max_tree_depth", "at most 256")
        if not 0 <= self._least_share <= 1:
            raise settings.wrong("min_token_prob", "from 0 to 1")
        self._replies: deque[tuple[bytes, str]] = deque()
        self._shared_tokens = 0
        # By cache root too: timing would otherwise tell one tenant what another was told.
        self._index: dict[tuple[bytes, str], list[Occurrence]] = {}

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, Sequence[DraftToken]]:
        return {request: self._guess(request, offer.most) for request, offer in offers.items()}

    def forget(self, request: Request) -> None:
        reply = self.text(request)[request.prompt_length :]
        super().forget(request)
        self._replies.append((request.root, reply))
        self._shared_tokens += len(reply)
        for key, end in _keys(reply):
            places = self._index.setdefault((request.root, key), [])
            places.append((reply, end))
            del places[:-_PLACES]
        while (
            len(self._replies) > max(0, self._max_replies)
            or self._shared_tokens > _MAX_SHARED_TOKENS
        ):
            root, oldest = self._replies.popleft()
            self._shared_tokens -= len(oldest)
            for key in {key for key, _ in _keys(oldest)}:
                places = self._index.pop((root, key), [])
                if kept := [place for place in places if place[0] is not oldest]:
                    self._index[root, key] = kept

    def _guess(self, request: Request, most: int) -> list[DraftToken]:
        text = self.text(request)
        for length in _KEY_LENGTHS:
            ending = text[-length:]
            places = [
                *islice(_occurrences(text, ending), _PLACES),
                *self._index.get((request.root, ending), ()),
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

    def _follow(self, places: list[Occurrence], matched: int, most: int) -> tuple[float, int, str]:
        """A draft, after the number of its tokens that the counts expect to be right."""
        count = min(most, int(self._factor * matched))
        rests = [rest for text, end in places if (rest := text[end : end + count])]
        share, score, following = 1.0, 0.0, ""
        while rests:
            [(token, votes)] = Counter(rest[0] for rest in rests).most_common(1)
            if (share := share * votes / len(rests)) < self._least_share:
                break
            score, following = score + share, following + token
            rests = [rest[1:] for rest in rests if rest[0] == token and len(rest) > 1]
        return score, matched, following


def _keys(text: str) -> Iterator[tuple[str, int]]:
    for length in _KEY_LENGTHS:
        for end in range(length, len(text)):
            yield text[end - length : end], end


def _occurrences(text: str, ending: str) -> Iterator[Occurrence]:
    limit = len(text) - 1
    while (at := text.rfind(ending, 0, limit)) >= 0:
        yield text, at + len(ending)
        limit = at + len(ending) - 1


def _match_length(text: str, place: Occurrence, most: int) -> int:
    other, end = place
    most = min(most, end, len(text))
    return next((back for back in range(most) if text[-1 - back] != other[end - 1 - back]), most)


def _graded(following: str, matched: int) -> list[DraftToken]:
    """Each guess that comes true lengthens the match for the next."""
    return [
        DraftToken(ord(each), min(matched + at, GRADES) - 1) for at, each in enumerate(following)
    ]
