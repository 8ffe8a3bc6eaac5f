import json
import shutil

import numpy as np
import pytest

from autoassign_jax import Dataset, Detector, TrainingError, evaluate, generate_scenes, open_dataset, train
from tests.training.runs import STEPS, saved_steps


@pytest.mark.slow
def test_a_run_saves_its_best_threshold_and_a_card_without_the_users_paths(trainer, reference):
    detector, figures = (
        Detector.load(reference, config=trainer.config(reference)),
        json.loads((reference / "eval.json").read_text()),
    )
    result = evaluate(detector, open_dataset(trainer.data, split="val"))
    assert (
        detector.min_score == figures["min_score"] == pytest.approx(result.errors["best_min_score"], abs=1e-3)
    )
    assert detector.min_score != 0.3 and detector.training.scale == detector.resize.short_side / 64
    card = (reference / "model" / "README.md").read_text("utf-8")
    assert f"| {figures['AP']:.3f} | {figures['AP50']:.3f} |" in card and "| triangle |" in card
    assert '"learning_rate"' in card and trainer.data.parent.name not in card


@pytest.mark.slow
def test_a_run_that_loses_a_validation_image_fails_and_keeps_its_work(trainer, tmp_path):
    data = shutil.copytree(trainer.data, tmp_path / "data")
    config, image = trainer.config(tmp_path / "run", data__path=data), data / "images/val3.png"
    scored = []

    def lose_it_after_an_evaluation(step, metrics):
        if "AP" in metrics:
            scored.append(step)
            image.rename(tmp_path / "away.png")

    with pytest.raises(TrainingError, match=r"1 of the 7 images .*val3\.png.* same command resumes"):
        train(config, callbacks=[lose_it_after_an_evaluation])
    assert [Detector.load(config.out, config=config).training.step] == scored
    assert max(saved_steps(tmp_path / "run")) == STEPS
    (tmp_path / "away.png").rename(image)
    train(config)
    assert json.loads((tmp_path / "run/eval.json").read_text())["step"] == STEPS


@pytest.mark.slow
def test_validation_scores_an_unusually_large_image_as_evaluation_does(trainer, tmp_path):
    scenes = generate_scenes(20, seed=2, size=64)
    mosaic = np.tile(scenes[0].image, (3, 3, 1))
    boxes = np.concatenate([scenes[0].boxes + 64 * np.array([x, y, x, y]) for x, y in np.ndindex(3, 3)])
    columns = zip(
        *((s.image, s.boxes, s.labels) for s in scenes),
        (mosaic, boxes, np.tile(scenes[0].labels, 9)),
        strict=True,
    )
    val = Dataset.from_arrays(*columns, scenes.class_names)
    config = trainer.config(tmp_path, data__path=None)
    result = train(config, train_data=generate_scenes(16, seed=1, size=64), val_data=val)
    assert evaluate(Detector.load(tmp_path, config=config), val).metrics == pytest.approx(result.metrics)
