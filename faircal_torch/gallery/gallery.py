"""Enrolled faces, described once and searched by calibrated score."""

import copy
import json
import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import calibrators
from ..calibrators import Calibrator, storage, thresholds
from ..calibrators.inner_folds import logit
from ..calibrators.scorer import explain_nan
from ..core.checks import ArrayLike
from ..core.devices import resolve_device
from ..core.errors import InputError
from ..core.faces import Faces
from ..core.files import FileKind, StrPath, check_output
from ..core.people import rank_within
from . import false_alarms
from .duplicates import find_duplicates
from .false_alarms import NEIGHBOURS, PHOTOS, Neighbours, Trials
from .labels import EnrollmentLabels
from .locking import create_fork_safe_lock
from .shard import Shard

GALLERY_FILE = FileKind.starting(
    "a gallery", rb'.{8}\{"__metadata__":\{.{0,100000}?"format":"faircal-gallery"'
)
LIKELY = 0.9  # that two faces are one person, if each has one other photo in the gallery
FEWEST_TRIALS, ALARMS_WANTED = 8192, 200  # in a large gallery, a sample sets the threshold
MOST_PHOTOS = 1000  # of one person that their searches can see past
BATCH = 4096  # of those searches
MAX_HIT_COUNT = 20_000_000  # probes times `k` in one search; each takes 25 to 100 bytes


@dataclass(frozen=True, eq=False)
class Hits:
    """Each probe's best faces, best first. The tensors are `[Q, k]`, on the gallery's device.

    A place with no face has row -1, name None, and NaN scores, which reach no threshold. That is
    every place of a probe whose photo failed, and those beyond the gallery's size.

    Attributes:
        rows: Places in the gallery, as it was when searched.
        log_odds: Rank and decide with these.
        probability: That the two faces show one person.
        names: A list of `k` names for each probe.
    """

    rows: Tensor
    log_odds: Tensor
    probability: Tensor
    names: list[list[str | None]]


class Duplicates(NamedTuple):
    """Pairs of enrolled faces, most alike first: `[T, 2]` rows, `[T]` log-odds, and T two names."""

    rows: Tensor
    log_odds: Tensor
    names: list[tuple[str, str]]


class Gallery:
    """Enrolled faces, to be searched for the best matches of new ones.

    It keeps its own copy of the calibrator and of the embeddings, on the calibrator's device.
    Threads may share it; their calls, and a fork, wait for the call in progress. Unless it is
    sharded, it can be pickled.

    Args:
        calibrator: A fitted calibrator.
        faces: `Faces`, or `[N, D]` embeddings. A failed photo keeps its row, and is never found.
        names: `[N]`, kept as text. By default those of `Faces`. An image with no name, which
            `embed` names by its position, gets a number that no other row has: "0", "1" and so on.
        identities: `[N]` who each face is, or None. Where none is given, faces of one name are
            one person.
        sharded: Spread the faces over the processes of torch.distributed. Each process must then
            make the same calls with the same arguments, and gets the whole result.

    Example:
        >>> embeddings, people, _ = synthetic_faces(n_people=300, photos=3, width=128)
        >>> cal = Baseline().fit(embeddings[:600], identities=people[:600])
        >>> gallery = Gallery(cal, embeddings[600::3], names=people[600::3])
        >>> hits = gallery.search(embeddings[[604]], k=1)
        >>> hits.names
        [['201']]
        >>> hits.log_odds >= gallery.threshold(fpir=0.2, log_odds=True)
        tensor([[True]])
    """

    def __init__(
        self,
        calibrator: Calibrator,
        faces: ArrayLike | Faces | None = None,
        names: Any = None,
        *,
        identities: Any = None,
        sharded: bool = False,
    ) -> None:
        if not isinstance(calibrator, Calibrator):
            raise InputError(f"Gallery takes a fitted calibrator, not {type(calibrator).__name__}")
        self._cal = cal = copy.deepcopy(calibrator)
        width = cal.width  # which raises if it is not fitted
        self._shard = Shard(cal.formula(), width, cal.device, shared=sharded)
        self._labels = EnrollmentLabels([], [], 0)
        self._trials: dict[int, Trials] = {}  # by their number; kept until the gallery changes
        self._lock = create_fork_safe_lock()
        if faces is not None:
            self.add(faces, names, identities=identities)

    def __getstate__(self) -> dict[str, Any]:
        if self._shard.count > 1:
            raise TypeError("a sharded Gallery cannot be pickled: use save() and Gallery.load()")
        with self._lock:
            # An array is pickled by value. multiprocessing would put a tensor in shared memory.
            embeddings = self._gather_embeddings().numpy()
            return {"calibrator": self._cal, "embeddings": embeddings, "labels": self._get_labels()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Gallery.__init__(self, state["calibrator"])
        self._restore_rows(torch.from_numpy(state["embeddings"]), state["labels"])

    def __len__(self) -> int:
        return len(self._labels.names)

    def __repr__(self) -> str:
        return f"Gallery({len(self):,} faces, {self._cal.width}-d, {self._cal.method})"

    @property
    def names(self) -> list[str]:
        """The name of each row."""
        return list(self._labels.names)

    @property
    def identities(self) -> list[str | None]:
        """The identity of each row, as text; None where none was given."""
        return [identity or None for identity in self._labels.identities]

    def add(
        self, faces: ArrayLike | Faces, names: Any = None, *, identities: Any = None
    ) -> list[str]:
        """Enroll more faces, as the last rows, and return their names.

        The arguments are those of `Gallery`. An image name from `Faces` that is already enrolled
        is an `InputError`, unless both faces have an identity or `names` is given.
        """
        with self._lock:
            table = self._cal._table(faces, "faces").detach()
            explain_nan(faces, table, "faces")
            image_names = faces.names if isinstance(faces, Faces) else None
            new_labels = self._labels.prepare_rows(len(table), names, identities, image_names)
            self._shard.add(table)
            self._labels.extend(new_labels)
            self._trials.clear()
            if self._cal.origin is None and isinstance(faces, Faces):
                self._cal.origin = faces.origin  # so that probes from another backbone are refused
        return new_labels.names

    def remove(self, names: Any = (), *, identities: Any = ()) -> None:
        """Erase every face that has one of these names or identities. Later rows move up.

        It copies the rest of the gallery, so remove many faces in one call. An unknown label, a
        name that several identities share, and a number that may be a row index are each an
        `InputError`, and nothing is removed.
        """
        with self._lock:
            is_kept = [not is_match for is_match in self._labels.match_rows(names, identities)]
            kept_labels = self._labels.select_rows(is_kept)
            self._shard.keep(torch.tensor(is_kept, dtype=torch.bool, device="cpu"))
            self._labels = kept_labels
            self._trials.clear()

    def search(self, probes: ArrayLike | Faces, k: int = 5, *, prior: float | None = None) -> Hits:
        """Exactly the `k` faces that score highest with each of the probes, `[Q, D]` or `Faces`.

        The scores are those of the calibrator's `score_matrix`, and so is `prior`. `Q * k` must be
        at most 20 million.
        """
        k = _count(k)
        with self._lock:
            table, shift = self._cal._table(probes, "probes"), self._cal._output(True, prior).shift
            if max(len(table), 1) * k > MAX_HIT_COUNT:
                raise InputError(
                    f"k={k:,} for {len(table):,} probes exceeds the limit of {MAX_HIT_COUNT:,} "
                    "hits in one search. Use a smaller k, or search for fewer probes at a time."
                )
            padding = k - min(k, max(len(self), 1))
            scores, rows = self._shard.top(self._shard.describe(table), k - padding)
            known = self._labels.names
            names = [[known[i] if i >= 0 else None for i in row] for row in rows.tolist()]
        log_odds = scores + shift if shift else scores
        if any(row[-1] is None for row in names):
            explain_nan(probes, table, "probes")
            log_odds = log_odds.masked_fill(rows < 0, math.nan)
        if padding:
            rows = pad(rows, (0, padding), value=-1)
            log_odds = pad(log_odds, (0, padding), value=math.nan)
            names = [row + [None] * padding for row in names]
        return Hits(rows, log_odds, log_odds.sigmoid(), names)

    def warm_up(self) -> Self:
        """Prepare a large gallery's fused kernels now, so that the next search has them."""
        with self._lock:
            self._shard.warm_up()
        return self

    def duplicates(
        self, fpir: float | None = None, *, k: int | None = None, prior: float | None = None
    ) -> Duplicates:
        """The pairs of faces that are likely one person, under two identities.

        Faces with byte-identical embeddings are always listed, whatever their score. A result of
        more than 5 million pairs is an `InputError`.

        Args:
            fpir: List the pairs that reach `threshold(fpir)`. By default, those that would be one
                person nine times in ten, if each face had one other photo in the gallery.
            k: Keep only the pairs that are among the best `k` of one of their faces.
            prior: For the log-odds that are returned. It does not change the list.
        """
        shift, k = self._cal._output(True, prior).shift, k if k is None else _count(k)
        with self._lock, torch.device("cpu"):
            if fpir is None:
                floor = logit(self._cal.genuine_share) + logit(LIKELY) + math.log(len(self) or 1)
            else:
                floor = self.threshold(fpir, log_odds=True)
            identity_ids = self._labels.compute_identity_ids()
            rows, scores = find_duplicates(self._shard, self._cal, identity_ids, floor, k)
            names = [(self._labels.names[i], self._labels.names[j]) for i, j in rows.tolist()]
        return Duplicates(rows, scores + shift, names)

    def threshold(
        self, fpir: float, *, log_odds: bool = False, prior: float | None = None
    ) -> float:
        """The score at or above which to report a hit, for this false alarm rate per search.

        `fpir` is the share of searches for people who are not enrolled that find someone. It is
        set for the kind of face that fares worst in this gallery, so ask again when it has grown.
        A rate that neither the gallery's faces nor the calibration pairs can support is an
        `InputError`. `log_odds` and `prior` are as in `search`.
        """
        if not 0 < fpir < 1:
            raise InputError(f"fpir must be a rate between 0 and 1, such as 0.01, not {fpir}")
        shift = self._cal._output(True, prior).shift
        with self._lock, torch.device("cpu"):
            if not len(self):
                raise InputError("the gallery is empty, so it has no threshold")
            count = min(len(self), max(FEWEST_TRIALS, math.ceil(ALARMS_WANTED / fpir)))
            if count not in self._trials:
                found = self._find_neighbours(count)
                self._trials[count] = false_alarms.as_trials(found, self._cal, len(self))
            value = false_alarms.threshold(self._trials[count], fpir, self._cal, len(self)) + shift
        return value if log_odds else thresholds.as_probability(value)

    def _find_neighbours(self, count: int) -> Neighbours:
        """Search for at most `count` of the gallery's own faces, and a few of each person."""
        people = self._labels.compute_identity_ids()
        keys = torch.randperm(len(self), generator=torch.Generator().manual_seed(self._cal.seed))
        rows = (rank_within(people, keys) < PHOTOS).nonzero()[:, 0]
        rows = rows[keys[rows].argsort()[:count]].sort().values
        vectors, photos = self._shard.vectors(rows), people.bincount()[people[rows]]
        k, parts = NEIGHBOURS + min(int(photos.max()), MOST_PHOTOS), []
        for own, some in zip(rows.split(BATCH), vectors.split(BATCH), strict=True):
            scores, others = (x.cpu() for x in self._shard.top(self._shard.describe(some), k))
            best = scores.masked_fill(people[others] == people[own, None], -math.inf).topk(
                NEIGHBOURS
            )
            parts.append((best.values, others.gather(1, best.indices) < own[:, None], scores[:, 0]))
        log_odds, earlier, highest = map(torch.cat, zip(*parts, strict=True))
        return Neighbours(vectors, photos, log_odds, earlier, float(highest.max()))

    def save(self, path: StrPath) -> None:
        """Write the faces, their names and the calibrator to one safetensors file, atomically.

        It holds biometric data, so only its owner can read it. Of a sharded gallery, the first
        process writes the whole.
        """
        check_output(path, GALLERY_FILE)
        with self._lock:
            table = self._gather_embeddings()
            if self._shard.rank == 0:
                labels = json.dumps(self._get_labels()).encode()
                own = {
                    "gallery.embeddings": table,
                    "gallery.labels": torch.frombuffer(bytearray(labels), dtype=torch.uint8),
                }
                storage.write(path, self._cal.method, self._cal.state_dict() | own, "gallery")
            self._shard.wait()

    def _gather_embeddings(self) -> Tensor:
        """Return all rows, `[N, D]` on the CPU, at rank 0, and none at other ranks."""
        row_count = len(self) if self._shard.rank == 0 else 0
        embeddings = torch.empty(row_count, self._cal.width, dtype=torch.float32, device="cpu")
        for _, rows, vectors in self._shard.batches():
            if row_count:
                embeddings[rows] = vectors
        return embeddings

    def _get_labels(self) -> list[Any]:
        """Return the labels in the order of the file format."""
        return [self.names, list(self._labels.identities), self._labels.name_counter]

    def _restore_rows(self, embeddings: Tensor, labels: list[Any]) -> None:
        """Fill an empty gallery from the results of `_gather_embeddings` and `_get_labels`."""
        names, identities, name_counter = labels
        self._labels = self._labels.prepare_rows(len(embeddings), names, identities)
        self._labels.name_counter = int(name_counter)
        self._shard.add(embeddings)

    @classmethod
    def load(
        cls, path: StrPath, device: str | torch.device = "cpu", *, sharded: bool = False
    ) -> Self:
        """Read a file written by `save`. It holds no code; a damaged one is an `InputError`."""
        method, state = storage.read(path, "gallery")
        table, labels = (state.pop(f"gallery.{name}", None) for name in ("embeddings", "labels"))
        if table is None or labels is None:
            raise InputError(f"{path} is not a well-formed gallery: it has no faces or no labels")
        cal = calibrators.restore(path, method, state).to(resolve_device(device))
        gallery = cls(cal, sharded=sharded)
        try:
            embeddings = cal._table(table, "embeddings")
            gallery._restore_rows(embeddings, json.loads(labels.numpy().tobytes()))
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is not a well-formed gallery: {error}") from error
        return gallery


def _count(k: Any) -> int:
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"the number of matches must be a whole number from 1 up, not {k!r}")
    return int(k)
