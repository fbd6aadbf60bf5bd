"""Running a model's image towers beside its steps, and keeping what they make.

They have a thread of their own, which takes turns with the engine's at the compute threads.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from plancha.backends.batch import Backend, run_tower
from plancha.backends.sizing import IMAGE_CACHE_BYTES
from plancha.engine.images import ImageRequest, PlacedImage
from plancha.errors import first_line
from plancha.models.vision.base import Vision
from plancha.weights.formats import Floats

logger = logging.getLogger(__name__)

# Of one client's requests. Rows take much memory, so they are not made far ahead of their use.
_MAX_JOBS = 4


class Sight:
    def __init__(self, vision: Vision, towers: Sequence[Backend]) -> None:
        self.vision = vision
        self.encoded = 0  # images, not counting those that were found in the cache
        self._towers = [partial(run_tower, each) for each in towers]
        self._thread = ThreadPoolExecutor(1, "tower")
        self._jobs: dict[ImageRequest, Future[None]] = {}
        # By the request's root too, so that hits tell no more than those of pages do.
        self._cache: OrderedDict[bytes, list[Floats]] = OrderedDict()
        self._cached_bytes, self._lock = 0, threading.Lock()
        self._is_closed = False

    def prepare(self, request: ImageRequest, start: int) -> Future[None]:
        """Work towards its being ready from `start`. It may ask again once the future is done."""
        wanted = [each for each in request.prompt.images if each.spans[-1].stop > start]
        missing = [each for each in wanted if not self._recall(request, each)]
        self._jobs = {each: job for each, job in self._jobs.items() if not job.done()}
        others = [job for each, job in self._jobs.items() if each.client == request.client]
        if missing and len(others) >= _MAX_JOBS:
            return others[0]
        self._jobs[request] = job = Future[None]()
        self._go_on(request, start, missing, job)
        return job

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)

    def _go_on(
        self, request: ImageRequest, start: int, images: list[PlacedImage], job: Future[None]
    ) -> None:
        """Each image goes to the back of the line, so that many in one request hold up no other."""

        def work() -> None:
            try:
                if not self._recall(request, images[0]):
                    self._encode(request, images[0])
            except Exception as error:
                logger.exception("An image could not be encoded")
                request.failure = f"an image could not be encoded: {first_line(error)}"
            self._go_on(request, start, images[1:], job)

        if images and self._is_wanted(request):
            self._thread.submit(work)
        else:
            request.ready_from = request.ready_from if images else start
            job.set_result(None)

    def _is_wanted(self, request: ImageRequest) -> bool:
        return not (request.finish_reason or request.failure or self._is_closed)

    def _recall(self, request: ImageRequest, image: PlacedImage) -> bool:
        with self._lock:
            if tiles := self._cache.get(key := request.root + image.picture.digest):
                self._cache.move_to_end(key)
                request.rows.update(zip(image.spans, tiles, strict=True))
        return image.spans[0] in request.rows

    def _encode(self, request: ImageRequest, image: PlacedImage) -> None:
        tiles = []
        for rows in self.vision.see(image.picture.decode(), self._towers):
            tiles.append(rows)
            if not self._is_wanted(request):
                return
        if list(map(len, tiles)) != list(map(len, image.spans)):
            raise ValueError("its pixels do not have the size that its header gives")
        request.rows.update(zip(image.spans, tiles, strict=True))
        self.encoded += 1
        with self._lock:
            self._cache[request.root + image.picture.digest] = tiles
            self._cached_bytes += sum(each.nbytes for each in tiles)
            while self._cached_bytes > IMAGE_CACHE_BYTES:
                self._cached_bytes -= sum(
                    each.nbytes for each in self._cache.popitem(last=False)[1]
                )
