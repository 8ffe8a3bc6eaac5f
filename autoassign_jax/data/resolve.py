"""Choosing the fields of a config that are "auto" from the training set. docs/finetune.md has the rules.

Each rule sees the config as the rules before it, and the user's own values, have left it.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.config.fields import AUTO, auto_fields, without_auto
from autoassign_jax.config.records import with_fields
from autoassign_jax.config.training import Config
from autoassign_jax.data.checks import BoxTable, training_subset
from autoassign_jax.data.classes import classes_in_use
from autoassign_jax.data.dataset import Dataset, areas, has_targets, is_target
from autoassign_jax.data.plan import cached_sides, canvas_side
from autoassign_jax.data.resize import scale_in_prediction
from autoassign_jax.data.symmetry import Symmetry
from autoassign_jax.errors import InputError, require
from autoassign_jax.ops.process import has_accelerator, images_per_device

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
USUAL_SET_TOKENS = (100_000, 500_000)
"""A set of so many tokens gets `schedule.usual_steps`. A larger set gets more, and a smaller one fewer."""
LARGE_SET_POWER, SMALL_SET_POWER = 0.5, 0.45
"""Beyond those sizes, the steps follow these powers of the size."""
MODEL_LABELLED_SHARE = 1 / 8
"""So much does a model-labelled image count towards that size. A student soon knows what its teacher does."""
SECOND_ROUND = 0.5
"""The share of those steps that a run gets which starts from a trained detector."""
ACCELERATOR_STEPS, TILED_STEPS = 2, 2
"""A run on a GPU or TPU gets so many times the steps. So does one on tiles, whose tiny objects are unlike
those that the head was pretrained on."""
MIN_STEPS, STEP_MULTIPLE = 100, 20
RATES = (1.2e-3, 2.5e-3)
"""Muon's learning rate for a run of the usual length or more, and the most that a shorter one gets."""
VIEW_TOKENS_PER_CROP = 120
"""So many tokens get their features computed for each crop that the run trains on."""
CROPS_PER_VIEW, MAX_VIEWS = 45, 16
"""A few photos do not use that up: a run gets at most one copy of each for so many crops."""
STEPS_PER_EVALUATION = 40
TILED_EVALUATIONS = 2
"""Searching and joining tiles takes long, even on kept features."""
EVALUATIONS, EVALUATION_SHARE = 3, 0.25
"""A run evaluates less often if that would compute features anew for over this share of its own tokens."""
TILE_OVERHEAD = 2.0
"""Tiles overlap, and the image is also seen whole, so prediction takes about so many times its tokens."""
CACHE_FILL = 0.9
"""The share of the cache that is planned for. The zooms of the views are random, and so is their size."""

_FLIP = "data.augment.flip_probability"
_TURNS = "data.augment.vertical_flip_probability", "data.augment.quarter_turn_probability"
_SIDES = "data.resize.short_side", "data.resize.long_side"
CHOSEN_FOR_BACKBONE = _CACHED_VIEWS, _EVALUATIONS = "data.cached_views", "runtime.evaluations"


class _Choice(NamedTuple):
    values: dict[str, Any]
    reason: str


def resolve(config: Config, dataset: Dataset) -> Config:
    """The config with the values that `train` would choose for its "auto" fields on this training set.

    Each choice is logged with its reason. The two sides and the tile are chosen together: if a side is given,
    the other two get their defaults. Only `data.cached_views` and `runtime.evaluations` stay "auto", since
    they depend on the size of the backbone's features, which `train` knows once it has the weights.

    Args:
        config: Any config. The fields that have a value keep it.
        dataset: The training images.

    Returns:
        A config that `train`, `batches` and `build_model` take as it is.

    Example:
        >>> config = resolve(load_config("finetune_auto"), generate_scenes(8, seed=0))
        >>> config.model.strides, config.schedule.steps
        ((8, 16, 32), 120)
    """
    require(isinstance(config, Config), f"resolve takes a whole Config, not a {type(config).__name__}.")
    require(isinstance(dataset, Dataset), f"resolve takes a Dataset, not a {type(dataset).__name__}.")
    return resolve_for(config, classes_in_use(dataset, config.data))


def resolve_for(config: Config, dataset: Dataset) -> Config:
    """`resolve`, for a training set that has the config's classes already."""
    undecided = set(open_fields(config)) - set(CHOSEN_FOR_BACKBONE)
    if not undecided:
        return config
    if not undecided.issuperset(_SIDES):  # the sides and the tiles only make sense together
        undecided -= {*_SIDES, "decode.tile"}
    resolved, made = without_auto(config), []

    def apply(choice: _Choice) -> None:
        nonlocal resolved
        values = {name: value for name, value in choice.values.items() if name in undecided}
        if values:
            resolved = with_fields(resolved, values)
            made.append(choice._replace(values=values))

    is_accelerated = "batch_size" in undecided and has_accelerator()
    if "batch_size" in undecided:
        apply(_batch_size(resolved))
    train = _training_images(dataset, config)
    if has_targets(train):  # the checks refuse any other set, and say why
        profile = _Profile.of(train)
        steps = functools.partial(_steps, is_accelerated=is_accelerated)
        for rule in (_tiles, _size, _crop, _strides, _detections, steps, _rate):
            for choice in rule(resolved, profile):
                apply(choice)
        for choice in (*_points_for_tiny_boxes(resolved, train, undecided), *_mirrors(train, undecided)):
            apply(choice)
    _log("this data set", made)
    return with_fields(
        resolved, {_CACHED_VIEWS: config.data.cached_views, _EVALUATIONS: config.runtime.evaluations}
    )


def resolve_cache(config: Config, train: Dataset, val: Dataset, token_bytes: int) -> Config:
    """Choose the `CHOSEN_FOR_BACKBONE`, for one whose cached features take so many bytes a token."""
    undecided, config = auto_fields(config), without_auto(config)
    work, choices = _Work.of(config, train, token_bytes), []
    views = config.data.cached_views if token_bytes else 0
    if _CACHED_VIEWS in undecided and token_bytes:
        choices.append(_views(work))
        views = choices[-1].values[_CACHED_VIEWS]
    if _EVALUATIONS in undecided:
        choices.append(_evaluations(config, val, work, views))
    _log("this backbone", choices)
    return with_fields(config, {name: value for values, _ in choices for name, value in values.items()})


class _Work(NamedTuple):
    """The sizes of a run that decide what is worth caching."""

    crops: int
    crop_tokens: float
    view_tokens: float
    """Those of one cached copy of every image."""
    room_tokens: float
    token_bytes: int

    @classmethod
    def of(cls, config: Config, train: Dataset, token_bytes: int) -> Self:
        steps = _length(config, len(train))
        side = canvas_side(config.data, config.decode.tile) or config.data.resize.long_side
        seen, longest = _seen_sizes(config, train), max(side, config.data.cached_side)
        zooms = np.geomspace(*config.data.augment.scale_range, 9)
        view = np.mean([cached_sides(seen * zoom, longest).prod(axis=1).sum() for zoom in zooms]).item()
        room = config.data.cache_gib * 2**30 / token_bytes if token_bytes else 0
        return cls(steps * config.batch_size, side**2 / TOKEN_PIXELS, view / TOKEN_PIXELS, room, token_bytes)


def _views(work: _Work) -> _Choice:
    wanted = round(VIEW_TOKENS_PER_CROP * work.crops / work.view_tokens)
    wanted = max(min(wanted, work.crops // CROPS_PER_VIEW, MAX_VIEWS), 1)
    views = min(wanted, int(CACHE_FILL * work.room_tokens / work.view_tokens))
    gib = work.view_tokens * work.token_bytes / 2**30
    kept = f"The frozen backbone keeps its features for so many copies of each image: {views * gib:.1f} GiB."
    too_large = f"The features would take {gib:.1f} GiB, too much for --data.cache-gib, so none are kept."
    return _Choice({_CACHED_VIEWS: views}, kept if views else too_large)


def _evaluations(config: Config, val: Dataset, work: _Work, views: int) -> _Choice:
    tokens = _seen_sizes(config, val).prod(axis=1).sum() / TOKEN_PIXELS
    tokens *= TILE_OVERHEAD if config.decode.tile else 1
    cached = views * work.view_tokens
    anew = tokens - max(work.room_tokens - cached, 0) if views else tokens
    trained = cached or work.crops * work.crop_tokens
    count = min(EVALUATIONS, 1 + int(EVALUATION_SHARE * trained / anew)) if anew > 0 else EVALUATIONS
    count = min(count, max(work.crops // config.batch_size // STEPS_PER_EVALUATION, 1))
    count = min(count, TILED_EVALUATIONS) if config.decode.tile else count
    reason = "They give the report its AP curve." if count == EVALUATIONS else "More would take long."
    return _Choice({_EVALUATIONS: count}, reason)


def _seen_sizes(config: Config, dataset: Dataset) -> Float[np.ndarray, "images 2"]:
    sizes = np.array([(sample.height, sample.width) for sample in dataset])
    return sizes * _scales(config, sizes)[:, None]


def open_fields(config: Config) -> list[str]:
    """The fields that are left to the data. With the epochs, it decides the steps, unless they are given."""
    names = auto_fields(config)
    if config.schedule.epochs == AUTO and config.schedule.steps is None:
        names.append("schedule.steps")
    return names


def _training_images(dataset: Dataset, config: Config) -> Dataset:
    first = dataset[: config.data.max_train_images]
    try:
        return training_subset(first, config.data, [])
    except InputError:  # it would leave no image, so there is nothing to choose from
        return first[:0]


@dataclasses.dataclass(frozen=True)
class _Profile:
    """The few figures about a training set that the rules need, in pixels of the original images."""

    image_sizes: Int[np.ndarray, "images 2"]
    box_counts: Int[np.ndarray, " images"]
    is_model_labelled: Bool[np.ndarray, " images"]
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
        counts = np.array([keep.sum() for _, keep in kept])
        is_model_labelled = np.array([sample.is_model_labelled for sample in dataset])
        return cls(sizes, counts, is_model_labelled, sides, 1 / np.bincount(labels)[labels])

    def quantile(self, values: Float[np.ndarray, " boxes"], share: float) -> float:
        """The value that `share` of the boxes stay under."""
        return float(np.quantile(values, share, weights=self.weights, method="inverted_cdf"))


def _batch_size(config: Config) -> _Choice:
    import jax  # check-data gives the batch size, so it does without, and takes no accelerator's memory

    devices, least = jax.device_count(), max(config.min_images_per_step, images_per_device())
    size = devices * math.ceil(least / devices)
    return _Choice({"batch_size": size}, "It is the least that gives each device enough work.")


def _tiles(config: Config, profile: _Profile) -> Iterator[_Choice]:
    side, share = _wanted_side(profile)
    if side > LONG_SIDES[1]:
        small = profile.quantile(profile.box_sides, SMALL)
        tile = 8 * round(TILE_INPUT / min(WANTED_TILED_SIDE / small, MAX_TILE_ENLARGEMENT) / 8)
        yield _Choice(
            {"decode.tile": tile},
            f"The small objects are {small:.0f} pixels across, and {share:.1%} of their image. They "
            f"would vanish in a shrunken image. In a tile they get {small * TILE_INPUT / tile:.0f}.",
        )


def _size(config: Config, profile: _Profile) -> Iterator[_Choice]:
    if config.decode.tile:
        yield _Choice(dict.fromkeys(_SIDES, TILE_INPUT), "It is the size at which the network sees a tile.")
        return
    side, share = _wanted_side(profile)
    side = min(side, LONG_SIDES[1])
    reason = f"The small objects, at {share:.1%} of the longer side, then get {share * side:.0f} pixels."
    yield _Choice(dict.fromkeys(_SIDES, side), reason)


def _wanted_side(profile: _Profile) -> tuple[int, float]:
    """The longer side at which the small objects are large enough, and their share of that side."""
    longer_sides = profile.image_sizes.max(axis=1)
    share = profile.quantile(profile.box_sides / longer_sides.repeat(profile.box_counts), SMALL)
    side = min(WANTED_SIDE / share, MAX_ENLARGEMENT * np.median(longer_sides))
    return _rounded(max(side, LONG_SIDES[0])), share


def _crop(config: Config, profile: _Profile) -> Iterator[_Choice]:
    shorter = np.median(profile.image_sizes.min(axis=1) * _scales(config, profile.image_sizes))
    side = min(CANVAS, max(_rounded(shorter), 2 * SIZE_MULTIPLE))
    yield _Choice({"data.canvas": side}, "Training crops have this side, which the images can fill.")


def _strides(config: Config, profile: _Profile) -> Iterator[_Choice]:
    if config.init_from is not None:  # a trained detector keeps its own
        return
    sides = profile.box_sides * _scales(config, profile.image_sizes).repeat(profile.box_counts)
    small, large = profile.quantile(sides, SMALL), profile.quantile(sides, LARGE)
    strides = (4,) * (small < TINY_SIDE) + (8, 16, 32) + (64,) * (large > HUGE_SIDE)
    reason = f"For the network, most objects are between {small:.0f} and {large:.0f} pixels across."
    yield _Choice({"model.strides": strides}, reason)


def _detections(config: Config, profile: _Profile) -> Iterator[_Choice]:
    most = int(profile.box_counts.max())
    cap = 100 * max(1, math.ceil(DETECTIONS_PER_OBJECT * most / 100))
    candidates = max(config.decode.candidates_per_level, CANDIDATES_PER_DETECTION * cap)
    values = {"decode.max_detections": cap, "decode.candidates_per_level": candidates}
    yield _Choice(values, f"The fullest training image has {most:,} objects.")


def _steps(config: Config, profile: _Profile, *, is_accelerated: bool) -> Iterator[_Choice]:
    pixels = profile.image_sizes.prod(axis=1) * _scales(config, profile.image_sizes) ** 2
    size = (pixels * np.where(profile.is_model_labelled, MODEL_LABELLED_SHARE, 1)).sum() / TOKEN_PIXELS
    few, many = (size / tokens for tokens in USUAL_SET_TOKENS)
    steps = config.schedule.usual_steps * min(few, 1) ** SMALL_SET_POWER * max(many, 1) ** LARGE_SET_POWER
    steps *= (SECOND_ROUND if config.init_from else 1) * (ACCELERATOR_STEPS if is_accelerated else 1)
    steps *= TILED_STEPS if config.decode.tile else 1
    steps = config.schedule.within_limits(max(STEP_MULTIPLE * round(steps / STEP_MULTIPLE), MIN_STEPS))
    side = canvas_side(config.data, config.decode.tile) or config.data.resize.long_side
    epochs = steps * config.batch_size * side**2 / pixels.sum()
    yield _Choice({"schedule.steps": steps}, f"That is about {epochs:.1f} epochs.")


def _rate(config: Config, profile: _Profile) -> Iterator[_Choice]:
    if config.init_from:
        rate, reason = RATES[0], "A trained detector needs only small updates."
    elif config.decode.tile or config.init_head is None:
        rate, reason = RATES[1], "The head has much to learn."
    else:
        shorter = config.schedule.usual_steps / _length(config, len(profile.image_sizes))
        rate = float(f"{np.clip(RATES[0] * math.sqrt(shorter), *RATES):.2g}")
        reason = "It suits a pretrained head, in a run of this length."
    yield _Choice({"optimizer.learning_rate": rate}, reason)


def _length(config: Config, images: int) -> int:
    schedule, steps_per_epoch = config.schedule, math.ceil(images / config.batch_size)
    return schedule.steps or schedule.within_limits(schedule.epochs * steps_per_epoch)


def _points_for_tiny_boxes(config: Config, train: Dataset, undecided: set[str]) -> Iterator[_Choice]:
    if "loss.force_topk" not in undecided:
        return
    tiny = BoxTable.of(train, config.data.resize).is_too_small(config.model.strides[0]).sum()
    if tiny:
        yield _Choice(
            {"loss.force_topk": True}, f"{tiny:,} boxes are too small to hold a point of their own."
        )


def _mirrors(train: Dataset, undecided: set[str]) -> Iterator[_Choice]:
    """The flips and turns that leave the labels true."""
    if undecided.isdisjoint([_FLIP, *_TURNS]):  # this rule alone reads pixels
        return
    symmetry = Symmetry(train)
    if _FLIP in undecided:
        yield _unless(symmetry.against_mirrors, [_FLIP], "Mirrored")
    if not undecided.isdisjoint(_TURNS):
        yield _unless(symmetry.against_turns, _TURNS, "Turned")


def _unless(objection: str | None, names: Sequence[str], verb: str) -> _Choice:
    if objection:
        return _Choice(dict.fromkeys(names, 0.0), objection)
    reason = f"{verb}, the objects of each class look like others of that class."
    return _Choice(dict.fromkeys(names, FLIP_PROBABILITY), reason)


def _scales(config: Config, sizes: Int[np.ndarray, "images 2"]) -> Float[np.ndarray, " images"]:
    """By how much each image is enlarged for the network."""
    resize, tile = config.data.resize, config.decode.tile
    return np.array([scale_in_prediction(size, resize, tile) for size in sizes.tolist()])


def _log(subject: str, choices: list[_Choice]) -> None:
    lines = [f"Chosen for {subject}. A flag overrides each:"]
    for values, reason in choices:
        lines += [f"  {' '.join(_flag(*item) for item in values.items())}", f"      {reason}"]
    if choices:
        logger.info("%s", "\n".join(lines))


def _rounded(side: float) -> int:
    return SIZE_MULTIPLE * round(side / SIZE_MULTIPLE)


def _flag(name: str, value: Any) -> str:
    flag = f"--{name.replace('_', '-')}"
    if value is True:
        return flag
    words = map(str, value) if isinstance(value, tuple) else [str(value)]
    return " ".join([flag, *words])
