"""A program for the first release, which uses each of its public names, arguments and flags.

It has taken the upgrade steps of the changelog.

Run it in a folder that holds `data` (COCO JSON), `resnet18.pth` and `model`. It writes its numbers to
program.json.
"""

import contextlib
import dataclasses
import io
import json
import runpy
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import autoassign_jax as aa

found = {}


def note(name, *values):
    found[name] = [float(np.sum(np.abs(x), dtype=float)) for x in jax.tree.leaves(values)]


def command(line, status=0):
    """Run `autoassign LINE`, and return what it printed."""
    sys.argv, printed = ["autoassign", *line.split()], io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            runpy.run_module("autoassign_jax", run_name="__main__")
        except SystemExit as end:
            assert end.code == status, f"{line}\n{printed.getvalue()}"
    return printed.getvalue()


class Strided(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 4, rngs=rngs)

    def __call__(self, x):
        return [self.linear(x[:, ::stride, ::stride]) for stride in (8, 16, 32)]


def positive(log_confidence, log_weights):
    return -(jnp.exp(log_weights) * log_confidence).sum()


def negative(scores, weights):
    return (weights * scores) ** 2


def box_loss(boxes, box):
    return jnp.abs(boxes - box).mean(axis=1) / 64


# Data
scenes = aa.generate_scenes(2, seed=3, size=64)
photos = aa.open_dataset("data", split="val", images="data/images")
first = photos.select([1, 0])[1]
sample = aa.Sample(
    name=first.name,
    image_id=first.image_id,
    height=first.height,
    width=first.width,
    boxes=first.boxes,
    labels=first.labels,
    crowd=first.crowd,
    areas=first.areas,
    read_image=lambda: first.image,
)
own = aa.Dataset(samples=[sample], class_names=photos.class_names, category_ids=photos.category_ids)
note("data", scenes[0].image, scenes[1].boxes, own[:1][0].image, own.category_ids, len(photos))

# The network, the loss and decoding
backbone = aa.BackboneConfig(weights=None, depth=18, width=2, style="caffe", frozen_stages=0, build=None)
architecture = aa.ModelConfig(
    num_classes=3, backbone=backbone, channels=8, tower_depth=1, norm_groups=2, convolution="xla"
)
model = aa.AutoAssign(config=architecture, rngs=nnx.Rngs(1))
assert model.config == architecture
images, sizes = np.stack([scene.image for scene in scenes]), np.int32([[64, 64], [60, 50]])
outputs = nnx.jit(lambda model: model(images=images, image_sizes=sizes, remat=True))(model)
outputs = aa.HeadOutputs(outputs.cls_logits, outputs.box_distances, outputs.objectness_logits)
mean, sigma = model.prior
prior = aa.CenterPrior(mean=mean + 0.1, sigma=sigma)
targets = aa.Targets(
    boxes=np.float32([scene.boxes[:2] for scene in scenes]),
    labels=np.int32([scene.labels[:2] for scene in scenes]),
    valid=np.array([[True, True], [False, True]]),
)
terms = aa.LossConfig(positive_term=positive, negative_term=negative, box_loss=box_loss, force_topk=True)
boxes, prior_mass, count = aa.loss_normalizers(
    prior=prior, targets=targets, image_shape=(64, 64), config=terms, grid=model.grid
)
normalizers = aa.Normalizers(boxes=2 * boxes, prior_mass=prior_mass, images=count)
pos, neg, center = aa.autoassign_loss(outputs, prior, targets)
losses = aa.autoassign_loss(
    outputs=outputs, prior=prior, targets=targets, config=terms, normalizers=normalizers
)
note("network", outputs)
note("loss", aa.Losses(pos, neg, center).total, losses, normalizers)

decoding = aa.DecodeConfig(score_threshold=0, candidates_per_level=20, iou_threshold=0.5, max_detections=1)
boxes, scores, labels, valid = aa.decode(outputs=outputs, image_sizes=sizes, config=decoding)
note("decode", aa.Detections(boxes, scores, labels, valid))

assignment = aa.assign(outputs=outputs, prior=prior, targets=targets, config=aa.LossConfig(), image=1)
fields = "boxes", "labels", "center_prior", "confidence", "positive_weights", "negative_weights"
assignment = aa.Assignment(*(getattr(assignment, name) for name in fields))
note("assign", assignment)
aa.draw_assignment(image=images[1], assignment=assignment, box=0).savefig("assignment.png")

# A saved model
loaded = aa.Detector.load(path="model", config=aa.ModelConfig(convolution="xla"))
detector = aa.Detector(
    model=loaded.model,
    class_names=loaded.class_names,
    category_ids=loaded.category_ids,
    resize=aa.ResizeConfig(short_side=64, long_side=64, pad_multiple=32),
    decode=loaded.decode,
)
detector.decode = decoding
detector.save(path="copy")
boxes, scores, labels = detector.predict(images="data/images/val0.png", min_score=0)
note(
    "predict", aa.Prediction(boxes, scores, labels), detector.predict([sample.image, images[0]], min_score=0)
)
picture = aa.draw_boxes(
    image=sample.image, boxes=boxes, labels=labels, class_names=detector.class_names, scores=scores
)
assert picture.shape == sample.image.shape
image, assignment = detector.assign(sample=sample, config=aa.LossConfig())
note("assign a sample", image, assignment.center_prior, assignment.positive_weights)

# Training
config = aa.Config(
    out="own",
    batch_size=2,
    model=dataclasses.replace(architecture, backbone=aa.BackboneConfig(weights=None, build=Strided)),
    loss=terms,
    decode=decoding,
    data=aa.DataConfig(
        path="data",
        resize=detector.resize,
        keep_empty_images=False,
        augment=aa.AugmentConfig(hue=0.1, flip_probability=0.5),
    ),
    optimizer=aa.OptimizerConfig(name="sgd", learning_rate=0.01, average_decay=0.5),
    schedule=aa.ScheduleConfig(steps=3, warmup_steps=0),
    runtime=aa.RuntimeConfig(report=False),
)
result = aa.train(config=config)
assert isinstance(result, aa.TrainResult) and len(result.metrics) == 12
history = [json.loads(line) for line in (result.folder / "metrics.jsonl").read_text().splitlines()]
keys = "step", "loss", "loss_pos", "loss_neg", "loss_center", "gradient_norm", "lr"
note("train", [[line[key] for key in keys] for line in history])
note("trained", nnx.state(aa.Detector.load(result.folder, config=config).model))
assert aa.load_config(source="autoassign_1x").batch_size == 16
assert issubclass(aa.InputError, ValueError) and issubclass(aa.TrainingError, RuntimeError)


# The guard
def hungry(x, scale):
    return scale * x + jnp.zeros(2**48 if x.dtype == jnp.float32 else 1, x.dtype)[0]


options = {
    "retry": False,
    "chunks": False,
    "split": None,
    "out_axes": 0,
    "keep_precision": "scale",
    "cpu": True,
    "host": jax.devices("cpu")[0],
    "restore_dtype": True,
    "restore_device": True,
    "remember": False,
    "is_oom": aa.is_out_of_memory,
}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    guarded = aa.oom_guard(hungry, bfloat16=True, **options)
    note("guard", guarded(jnp.ones(3), 2))
    report = guarded.last_report()
    assert isinstance(report, aa.GuardReport) and (report.rung, len(report.failures)) == ("bfloat16", 1)
    assert aa.OutOfMemoryWarning in [warning.category for warning in caught]
    try:
        aa.oom_guard(bfloat16=False, **options)(hungry)(jnp.ones(3), 2)
    except aa.OutOfMemoryError as error:
        note("no remedy", aa.is_out_of_memory(error=error), len(error.failures) > 0)

# The commands
TRAIN = """train --config finetune --out flags --seed 1 --batch-size 2 --init-from model --keep last
--backbone resnet18.pth --model.num-classes 3 --model.backbone.weights resnet18.pth --model.backbone.depth 18
--model.backbone.width 3 --model.backbone.style pytorch --model.backbone.frozen-stages 4 --model.channels 16
--model.tower-depth 1 --model.norm-groups 4 --model.norm-epsilon 1e-5 --model.head-init-std 0.01
--model.initial-class-probability 0.02 --model.initial-distance 4 --model.initial-prior-mean 0
--model.initial-prior-sigma 1 --model.center-prior per_class --model.objectness --model.convolution xla
--model.dtype float32 --loss.pos-weight 0.3 --loss.neg-weight 0.7 --loss.center-weight 0.5 --loss.box-weight 4
--loss.confidence-gain 2 --loss.confidence class --loss.focal-gamma 1.5 --loss.force-topk --loss.topk 3
--loss.log-floor -50 --loss.epsilon 1e-10 --loss.boxes-per-chunk 1 --decode.score-threshold 0
--decode.candidates-per-level 20 --decode.iou-threshold 0.5 --decode.max-detections 1 --data data
--images data/images --data.default none --data.train-split train --data.val-split val --data.val-fraction 0.3
--data.max-train-images 8 --data.max-val-images 2 --data.keep-empty-images --data.min-image-size 16
--data.max-shapes 1 --data.workers 1 --data.resize.short-side 64 --data.resize.long-side 64
--data.resize.pad-multiple 32 --data.augment.flip-probability 0.4 --data.augment.vertical-flip-probability 0.4
--data.augment.scale-range 0.8 1.2 --data.augment.brightness 0.1 --data.augment.contrast 0.1
--data.augment.saturation 0.1 --data.augment.hue 0.1 --optimizer.name sgd --optimizer.learning-rate 0.01
--optimizer.backbone-rate-factor 0.5 --optimizer.momentum 0.8 --optimizer.beta2 0.99
--optimizer.weight-decay 0.01 --optimizer.clip-norm 5 --optimizer.average-decay 0.9 --schedule.epochs 1
--steps 3 --schedule.min-steps 1 --schedule.max-steps 9 --schedule.warmup-steps 2
--schedule.min-warmup-steps 2
--schedule.warmup-start-factor 0.1 --schedule.decay drops --schedule.drops 0.5 0.9 --schedule.drop-factor 0.5
--runtime.micro-batch-size 1 --runtime.no-remat --runtime.precision-fallback --runtime.log-every 1
--runtime.evaluations 1 --runtime.checkpoint-minutes 5 --runtime.keep-checkpoints 2
--runtime.max-skipped-steps 3 --runtime.no-report --runtime.peer-timeout-seconds 30
--data.canvas None --data.augment.mosaic-probability 0 --data.augment.quarter-turn-probability 0
--decode.threshold-on class --decode.voting-iou None --decode.tile None"""
command(TRAIN)
history = [json.loads(line) for line in Path("flags/metrics.jsonl").read_text().splitlines()]
note("train with every flag", [[line[key] for key in keys] for line in history])
OPPOSITES = """train --config quickstart --out refused --model.no-objectness --loss.no-force-topk
--data.no-keep-empty-images --runtime.remat --runtime.no-precision-fallback --runtime.report --backbone none
--runtime.coordinator None --runtime.num-processes None --runtime.process-id None --schedule.steps 1
--data.images None --data.path nowhere"""
assert "nowhere does not exist" in command(OPPOSITES, status=2)

command("predict flags data/images/val0.png --out shown --min-score 0 --pictures")
command("predict flags data/images/val*.png --out predicted --no-pictures")
assert Path("shown/val0.detections.jpg").exists()
rows = json.loads(Path("predicted/predictions.json").read_text())
note("predict command", [[row[key] for key in ("image_id", "category_id", "bbox", "score")] for row in rows])
for source in ("flags", "predicted/predictions.json"):
    line = f"eval {source} --data data --split val --images data/images --match-ids --json"
    figures = json.loads(next(row for row in command(line).splitlines() if row.startswith("{")))
    note(f"eval {source}", [figures[key] for key in (*result.metrics, "images")])
assert "There is no nowhere" in command("predict nowhere data/images --config finetune", status=2)
assert "There is no nowhere" in command("eval nowhere --data data --config finetune", status=2)

command("export flags --format stablehlo --out detector --size 64 64 --batch-size 2")
command("export flags --format mmdet --out detector.pth --config finetune")
assert "There is no nowhere" in command("export nowhere --format onnx --out detector.onnx", status=2)
exported = jax.export.deserialize(bytearray(Path("detector").read_bytes()))
note("export", exported.call(images, sizes), json.loads(Path("detector.json").read_text())["input_shape"])

line = "check-data data --split val --images data/images --config quickstart --sheet sheet.jpg --all --json"
figures = json.loads(next(row for row in command(line).splitlines() if row.startswith("{")))
note("check-data", figures["images"], figures["boxes"])
assert "nowhere" in command("prepare-coco --from nowhere --to tfds", status=2)

Path("program.json").write_text(json.dumps(found, indent=1) + "\n")
