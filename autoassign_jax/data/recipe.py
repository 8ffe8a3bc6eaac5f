"""Choosing a config's `auto` fields from the training set. docs/finetune.md explains the rules.

Each rule sees the config as the rules before it, and the user's own values, have left it.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from autoassign_jax.config.records import flatten, to_record, with_fields
from autoassign_jax.config.training import Config, ScheduleConfig
from autoassign_jax.data.checks import BoxTable
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.overlap import areas
from autoassign_jax.data.plan import cached_sides, canvas_side
from autoassign_jax.data.resize import scale_in_prediction
from autoassign_jax.data.subset import has_targets, is_target
from autoassign_jax.data.symmetry import symmetry_of
from autoassign_jax.errors import require

logger = logging.getLogger(__name__)

SMALL, LARGE = 0.25, 0.95
"""The quantiles of the boxes' sides that stand for the small and the large objects."""
WANTED_SIDE, WANTED_TILED_SIDE = 36, 26
"""The pixels that a small object should have for the network. Tiles cost more, and get fewer."""
LONG_SIDES = (320, 832)
"""The range of an image's longer side for the network. An image that needs more is cut into tiles."""
MAX_ENLARGEMENT, MAX_TILE_ENLARGEMENT = 2.0, 1.5
TILE_INPUT = 576
SIZE_MULTIPLE = 64
CANVAS = 384
TINY_SIDE, HUGE_SIDE = 14, 288
"""Small objects under the first get a level of stride 4, and large ones over the second one of 64."""
FLIP_PROBABILITY = 0.5
TOKEN_PIXELS = 16 * 16
"""Work and memory are counted in tokens, which are cells of the network's input."""
DETECTIONS_PER_OBJECT, CANDIDATES_PER_DETECTION = 1.5, 5
STEPS, STEPS_SET_TOKENS = 1100, 300_000
"""The steps for a set of up to so many tokens. A larger set gets more, by the square root of its size."""
VIEW_TOKENS_PER_STEP, MAX_VIEWS = 400, 16
CACHE_FILL = 0.9
"""The share of the cache that is planned for. The zooms of the views are random, and so is their size."""

_FLIP = "data.augment.flip_probability"
_TURNS = "data.augment.vertical_flip_probability", "data.augment.quarter_turn_probability"
_SIDES = "data.resize.short_side", "data.resize.long_side"


def open_fields(config: Config) -> list[str]:
    """The fields that the user has left to be chosen. An open batch size is the least that it may be."""
    values, defaults = (dict(flatten(to_record(x))) for x in (config, Config()))
    unknown = [name for name in config.auto if name not in values]
    require(not unknown, f"auto names {', '.join(unknown)}, which is no field of the config.")
    given = {name for name in values if name not in config.auto or values[name] != defaults[name]}
    given -= {"batch_size"}
    if given & set(_SIDES):
        given.update(_SIDES)
    if config.schedule.epochs != ScheduleConfig().epochs:
        given.add("schedule.steps")
    return [name for name in config.auto if name not in given] + [_FLIP] * (values[_FLIP] is None)


def with_stored_choices(config: Config, stored: Mapping[str, Any]) -> Config:
    """`config` with the values that a run chose for its open fields."""
    choices = {name: stored[name] for name in open_fields(config)}
    if choices.get("batch_size", config.batch_size) < config.batch_size:
        del choices["batch_size"]
    return with_fields(config, choices)


@dataclasses.dataclass(frozen=True)
class _Profile:
    """The few figures about a training set that the rules need, in pixels of the original images."""

    image_sizes: Int[np.ndarray, "images 2"]
    box_counts: Int[np.ndarray, " images"]
    box_sides: Float[np.ndarray, " boxes"]
    """The square root of each box's area."""
    weights: Float[np.ndarray, " boxes"]
    """They make every class count alike, as it does in mAP."""

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        sizes = np.array([(sample.height, sample.width) for sample in dataset])
        kept = [(sample, is_target(sample)) for sample in dataset]
        boxes = np.concatenate([sample.boxes[keep] for sample, keep in kept])
        labels = np.concatenate([sample.labels[keep] for sample, keep in kept])
        sides = np.sqrt(areas(boxes))
        return cls(sizes, np.array([keep.sum() for _, keep in kept]), sides, 1 / np.bincount(labels)[labels])

    def quantile(self, values: Float[np.ndarray, " boxes"], share: float) -> float:
        """The value that `share` of the boxes stay under."""
        return float(np.quantile(values, share, weights=self.weights, method="inverted_cdf"))


class Recipe:
    """A config on its way to having all its open fields chosen, and the reason for each choice."""

    def __init__(self, config: Config) -> None:
        self.config, self._open = config, set(open_fields(config))
        self._lines: list[str] = []

    def fit_to_devices(self, devices: int) -> None:
        if "batch_size" in self._open and self.config.batch_size % devices:
            size = devices * math.ceil(self.config.batch_size / devices)
            self._choose(
                {"batch_size": size}, f"Each of the {devices} devices then gets its share of a batch."
            )

    def fit_sizes(self, train: Dataset) -> None:
        """Choose all that decides how large the network sees the objects."""
        if not self._open - {_FLIP} or not has_targets(train):  # the checks refuse such a set, and say why
            return
        profile = _Profile.of(train)
        for rule in (self._size, self._canvas, self._strides, self._detections, self._steps):
            rule(profile)
        tiny = BoxTable.of(train, self.config.data.resize).is_too_small(self.config.model.strides[0]).sum()
        if tiny:
            self._choose(
                {"loss.force_topk": True}, f"{tiny:,} boxes are too small to hold a point of their own."
            )

    def fit_to_data(self, train: Dataset) -> None:
        """Choose the sizes, and the augmentations that leave the labels true."""
        self.fit_sizes(train)
        if self._open & {_FLIP, *_TURNS}:
            against_mirrors, against_turns = symmetry_of(train)
            for names, objection, verb in (
                ([_FLIP], against_mirrors, "Mirrored"),
                (_TURNS, against_turns, "Turned"),
            ):
                reason = objection or f"{verb}, the objects of each class look like others of that class."
                self._choose(dict.fromkeys(names, 0.0 if objection else FLIP_PROBABILITY), reason)

    def fit_cache(self, train: Dataset, feature_bytes: int) -> None:
        """Choose the cached views, for a backbone whose frozen features take so many bytes a token."""
        if not feature_bytes or "data.cached_views" not in self._open:
            return
        config, sizes = self.config, np.array([(sample.height, sample.width) for sample in train])
        seen, canvas = sizes * self._scales(sizes)[:, None], canvas_side(config.data, config.decode.tile)
        zooms = np.geomspace(*config.data.augment.scale_range, 9)
        tokens = (
            np.mean([cached_sides(seen * zoom, canvas).prod(axis=1).sum() for zoom in zooms]) / TOKEN_PIXELS
        )
        gib = tokens * (feature_bytes + 3 * TOKEN_PIXELS) / 2**30
        wanted = round(VIEW_TOKENS_PER_STEP * self._step_count(len(train)) / tokens)
        views = min(max(wanted, 1), MAX_VIEWS, int(CACHE_FILL * config.data.cache_gib / gib))
        self._choose(
            {"data.cached_views": views},
            f"A frozen DINOv2 keeps its features for so many views of each image: {views * gib:.1f} GiB."
            if views
            else f"The features would take {gib:.1f} GiB, too much for --data.cache-gib, so none are kept.",
        )

    def log(self) -> None:
        if self._lines:
            logger.info("\n".join(["Chosen for this data set. A flag overrides each:", *self._lines]))

    def _choose(self, values: Mapping[str, Any], reason: str) -> None:
        values = {name: value for name, value in values.items() if name in self._open}
        if values:
            self.config = with_fields(self.config, values)
            self._lines += [f"  {' '.join(_flag(*item) for item in values.items())}", f"      {reason}"]

    def _size(self, profile: _Profile) -> None:
        longer_sides = profile.image_sizes.max(axis=1)
        share = profile.quantile(profile.box_sides / longer_sides.repeat(profile.box_counts), SMALL)
        side = _rounded(
            max(min(WANTED_SIDE / share, MAX_ENLARGEMENT * np.median(longer_sides)), LONG_SIDES[0])
        )
        small = profile.quantile(profile.box_sides, SMALL)
        if side > LONG_SIDES[1] and self._open >= {*_SIDES, "decode.tile"}:
            tile = 8 * round(TILE_INPUT / min(WANTED_TILED_SIDE / small, MAX_TILE_ENLARGEMENT) / 8)
            self._choose(
                dict.fromkeys(_SIDES, TILE_INPUT) | {"decode.tile": tile},
                f"The small objects are {small:.0f} pixels across, and {share:.1%} of their image. They "
                f"would vanish in a shrunken image. In a tile they get {small * TILE_INPUT / tile:.0f}.",
            )
        elif self.config.decode.tile:
            self._choose(
                dict.fromkeys(_SIDES, TILE_INPUT), "It is the size at which the network sees a tile."
            )
        else:
            side = min(side, LONG_SIDES[1])
            self._choose(
                dict.fromkeys(_SIDES, side),
                f"The small objects, at {share:.1%} of the longer side, then get {share * side:.0f} pixels.",
            )

    def _canvas(self, profile: _Profile) -> None:
        shorter = np.median(profile.image_sizes.min(axis=1) * self._scales(profile.image_sizes))
        side = min(CANVAS, max(_rounded(shorter), 2 * SIZE_MULTIPLE))
        self._choose({"data.canvas": side}, "Training crops have this side, which the images can fill.")

    def _strides(self, profile: _Profile) -> None:
        sides = profile.box_sides * self._scales(profile.image_sizes).repeat(profile.box_counts)
        small, large = profile.quantile(sides, SMALL), profile.quantile(sides, LARGE)
        strides = (4,) * (small < TINY_SIDE) + (8, 16, 32) + (64,) * (large > HUGE_SIDE)
        if self.config.init_from is None:  # a trained detector keeps its own
            reason = f"For the network, most objects are between {small:.0f} and {large:.0f} pixels across."
            self._choose({"model.strides": strides}, reason)

    def _detections(self, profile: _Profile) -> None:
        most = int(profile.box_counts.max())
        cap = 100 * max(1, math.ceil(DETECTIONS_PER_OBJECT * most / 100))
        candidates = max(self.config.decode.candidates_per_level, CANDIDATES_PER_DETECTION * cap)
        values = {"decode.max_detections": cap, "decode.candidates_per_level": candidates}
        self._choose(values, f"The fullest training image has {most:,} objects.")

    def _steps(self, profile: _Profile) -> None:
        config, sizes = self.config, profile.image_sizes
        pixels = (sizes.prod(axis=1) * self._scales(sizes) ** 2).sum()
        steps = 100 * round(STEPS * math.sqrt(max(pixels / TOKEN_PIXELS / STEPS_SET_TOKENS, 1)) / 100)
        steps = config.schedule.within_limits(steps)
        side = canvas_side(config.data, config.decode.tile) or config.data.resize.long_side
        epochs = steps * config.batch_size * side**2 / pixels
        self._choose({"schedule.steps": steps}, f"That is about {epochs:.1f} epochs.")

    def _step_count(self, images: int) -> int:
        schedule = self.config.schedule
        return schedule.steps or schedule.within_limits(
            schedule.epochs * math.ceil(images / self.config.batch_size)
        )

    def _scales(self, sizes: Int[np.ndarray, "images 2"]) -> Float[np.ndarray, " images"]:
        """By how much each image is enlarged for the network."""
        resize, tile = self.config.data.resize, self.config.decode.tile
        return np.array([scale_in_prediction(size, resize, tile) for size in sizes.tolist()])


def _rounded(side: float) -> int:
    return SIZE_MULTIPLE * round(side / SIZE_MULTIPLE)


def _flag(name: str, value: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    words = map(str, value) if isinstance(value, tuple) else [str(value)]
    return " ".join([flag, *words])
