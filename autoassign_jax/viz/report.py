"""The report: a training run or an evaluation on one page that needs no other file."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from autoassign_jax.data.dataset import Dataset, shown_name
from autoassign_jax.errors import InputError
from autoassign_jax.evaluation.ignored import without_ignored_labels
from autoassign_jax.evaluation.metrics import Evaluation, counted, is_federated
from autoassign_jax.files import write_text
from autoassign_jax.remote import Place
from autoassign_jax.structures import CenterPrior, Prediction
from autoassign_jax.viz import verdicts
from autoassign_jax.viz.advice import History, advice
from autoassign_jax.viz.class_table import class_table
from autoassign_jax.viz.curves import precision_recall, training_curves
from autoassign_jax.viz.error_tables import confusion_table, cost_table
from autoassign_jax.viz.html_parts import fraction, page, photo, plain_text, plot, table
from autoassign_jax.viz.lettering import Colour

_EXAMPLES = 4


class Scored(NamedTuple):
    """A model or a results file, with a prediction for each image and how they did."""

    name: str
    predictions: Sequence[Prediction]
    evaluation: Evaluation
    prior: CenterPrior | None = None


def write_report(path: Place, dataset: Dataset, models: Sequence[Scored], *, history: History = ()) -> None:
    """Write the page. `history` is the lines of a run's metrics.jsonl."""
    dataset = without_ignored_labels(dataset)
    parts = [_side_by_side(models)] if len(models) > 1 else []
    parts += [_section(dataset, model, history) for model in models]
    write_text(path, page(", ".join(model.name for model in models), "\n".join(parts)))


def _side_by_side(models: Sequence[Scored]) -> str:
    groups: dict[str, list[Mapping[str, float | None]]] = {
        "Figure": [model.evaluation.metrics for model in models],
        "AP of the class": [model.evaluation.ap_per_class for model in models],
        "AP50 lost to": [model.evaluation.analysis.ap_lost for model in models],
    }
    names, tables = [plain_text(model.name) for model in models], []
    for title, columns in groups.items():
        rows = [[plain_text(key), *(fraction(column[key]) for column in columns)] for key in columns[0]]
        tables.append(table([title, *names], rows))
    return f'<h1>Side by side</h1>\n<div class="pictures">{"".join(tables)}</div>'


def _section(dataset: Dataset, model: Scored, history: History) -> str:
    evaluation, analysis = model.evaluation, model.evaluation.analysis
    figures = "".join(
        f"<div><dt>{name}</dt><dd>{fraction(x)}</dd></div>" for name, x in evaluation.metrics.items()
    )
    found, false, missed = (int(counts.sum()) for counts in analysis.per_class)
    ranking = analysis.per_image.ranking()
    best = ranking[: min(_EXAMPLES, math.ceil(len(ranking) / 2))]
    worst = ranking[len(best) :][::-1][:_EXAMPLES]
    rules = " by the rules of LVIS" if is_federated(dataset) else ""
    training = f"<h2>Training</h2>\n{plot(training_curves(history), 'Loss, AP, learning rate and speed')}"
    return f"""<h1>AutoAssign: {plain_text(model.name)}</h1>
<p>Images: {len(dataset):,}. Classes: {len(dataset.class_names):,}. AP is the mAP over IoU 0.5 to 0.95{rules},
counting up to {evaluation.max_detections:,} detections in an image.</p>
<dl>{figures}</dl>
<p>At the score threshold {analysis.min_score:.3g} and IoU 0.5, {found:,} objects are found and
{missed:,} are missed, with {false:,} false alarms.</p>
<h2>What to do next</h2>
<ol>{"".join(f"<li>{item}</li>" for item in advice(dataset, evaluation, history))}</ol>
<h2>Where the AP is lost</h2>
{cost_table(analysis.ap_lost)}
<h2>Classes</h2>
{class_table(evaluation, model.prior)}
<h2>Confusion matrix</h2>
{confusion_table(analysis.confusion, list(evaluation.ap_per_class))}
<h2>Worst images</h2>
<p>The colours mark {_key("hits", verdicts.HIT)}, {_key("false alarms", verdicts.FALSE)} and
{_key("misses", verdicts.MISSED)}. Images are ranked by their own F1.</p>
{_examples(dataset, model, worst)}
<h2>Best images</h2>
{_examples(dataset, model, best)}
<h2>Likeliest labelling mistakes</h2>
<p>Here {_key("the model", verdicts.DETECTED)} disagrees most firmly with
{_key("the labels", verdicts.LABELLED)}. Either may be wrong.</p>
{_suspects(dataset, evaluation)}
<h2>Precision and recall</h2>
{plot(precision_recall(evaluation.precision), "Precision over recall")}
{training if history else ""}"""


def _examples(dataset: Dataset, model: Scored, indices: Sequence[int]) -> str:
    analysis, figures = model.evaluation.analysis, []
    for index in indices:
        (prediction,) = counted(
            dataset.select([index]), [model.predictions[index]], model.evaluation.max_detections
        )
        found, false, missed = (counts[index] for counts in analysis.per_image)
        draw = functools.partial(verdicts.verdict_picture, dataset, index, prediction, analysis.min_score)
        figures.append(
            _figure(draw, f"{shown_name(dataset[index])}: {found} found, {false} false, {missed} missed")
        )
    return _gallery(figures)


def _suspects(dataset: Dataset, evaluation: Evaluation) -> str:
    figures = []
    for suspect in evaluation.analysis.suspects:
        mark = suspect.labelled or suspect.detected
        assert mark
        x, y = np.reshape(mark.box, (2, 2)).mean(axis=0)
        caption = (
            f"{suspect.kind.capitalize()}? {shown_name(dataset[suspect.image])}, at x {x:.0f}, y {y:.0f}"
        )
        figures.append(_figure(functools.partial(verdicts.suspect_picture, dataset, suspect), caption))
    return _gallery(figures)


def _figure(draw: Callable[[], verdicts.Picture], caption: str) -> str:
    try:
        picture = photo(draw(), "An image with its boxes")
    except (InputError, OSError) as error:
        picture = f"<p>{plain_text(str(error))}</p>"
    return f"<figure>{picture}<figcaption>{plain_text(caption)}</figcaption></figure>"


def _gallery(figures: Sequence[str]) -> str:
    return f'<div class="pictures">{"".join(figures) or "<p>None.</p>"}</div>'


def _key(text: str, colour: Colour) -> str:
    return f'<span class="key" style="background:rgb{colour}">{text}</span>'
