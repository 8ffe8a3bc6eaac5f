"""The loss as the paper writes it: NumPy in float64, plain loops, and no code of the package's."""

import numpy as np

STRIDES = (8, 16, 32, 64, 128)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def iou_and_giou(boxes, box):
    def area(low, high):
        return np.prod((high - low).clip(0), axis=-1)

    common = area(np.maximum(boxes[:, :2], box[:2]), np.minimum(boxes[:, 2:], box[2:]))
    hull = area(np.minimum(boxes[:, :2], box[:2]), np.maximum(boxes[:, 2:], box[2:]))
    union = area(boxes[:, :2], boxes[:, 2:]) + area(box[:2], box[2:]) - common
    return common / union, common / union - (hull - union) / hull


def at_points(outputs, image, strides=STRIDES, offset=0):
    """Each point's place, stride, scores and predicted box."""
    grid = [
        ((column + offset) * stride, (row + offset) * stride, stride)
        for level, stride in zip(outputs.cls_logits, strides, strict=True)
        for row, column in np.ndindex(level.shape[1:3])
    ]
    points, strides = np.split(np.array(grid, float), [2], axis=1)
    logits, distances, objectness = (
        np.concatenate([np.asarray(x, float)[image].reshape(-1, x.shape[-1]) for x in levels])
        for levels in (outputs.cls_logits, outputs.box_distances, outputs.objectness_logits)
    )
    boxes = np.hstack([points - distances[:, :2], points + distances[:, 2:]])
    return points, strides, sigmoid(logits) * sigmoid(objectness), boxes


def plain_positive_weights(outputs, prior, targets):
    """For each valid box of the batch, the weights of the points inside it."""
    mean, sigma = np.asarray(prior, float)
    for image, (boxes, labels, valid) in enumerate(zip(*targets, strict=True)):
        points, strides, scores, predicted = at_points(outputs, image)
        for box, k in zip(boxes[valid].astype(float), labels[valid], strict=True):
            inside = (points > box[:2]).all(axis=1) & (points < box[2:]).all(axis=1)
            offsets = (points[inside] - (box[:2] + box[2:]) / 2) / strides[inside]
            g = np.exp(-((offsets - mean[k]) ** 2) / (2 * sigma[k] ** 2)).prod(axis=1)
            confidence = scores[inside, k] * np.exp(-5 * (1 - iou_and_giou(predicted[inside], box)[1]))
            w = np.exp(3 * confidence) * g
            yield w / w.sum()


def plain_loss(
    outputs,
    prior,
    targets,
    *,
    grid=(STRIDES, 0),
    term_weights=(0.25, 0.75, 0.75),
    box_weight=5,
    gain=3,
    deciding=np.multiply,
    positive=lambda confidence, weights: -np.log((weights * confidence).sum()),
    negative=lambda scores, weights: -((scores * weights) ** 2) * np.log(1 - scores * weights),
    box_loss=lambda boxes, box: 1 - iou_and_giou(boxes, box)[1],
):
    """The positive, negative and centre loss. Every box must hold at least two points."""
    mean, sigma = np.asarray(prior, float)
    pos, neg, masses = 0, 0, []
    for image, (boxes, labels, valid) in enumerate(zip(*targets, strict=True)):
        points, strides, scores, predicted = at_points(outputs, image, *grid)
        boxes, labels, v, mass = boxes[valid].astype(float), labels[valid], np.ones_like(scores), 0
        for box, k in zip(boxes, labels, strict=True):
            inside = (points > box[:2]).all(axis=1) & (points < box[2:]).all(axis=1)
            offsets = (points[inside] - (box[:2] + box[2:]) / 2) / strides[inside]
            g = np.exp(-((offsets - mean[k]) ** 2) / (2 * sigma[k] ** 2)).prod(axis=1)
            location = np.exp(-box_weight * box_loss(predicted[inside], box))
            w = np.exp(gain * deciding(scores[inside, k], location)) * g
            pos, mass = pos + positive(scores[inside, k] * location, w / w.sum()), mass + g.sum()
            f = 1 / (1 - np.max([iou_and_giou(predicted[inside], other)[0] for other in boxes], axis=0))
            v[inside, k] = 1 - (f - f.min()) / (f.max() - f.min())
        neg += negative(scores, v).sum()
        masses.append(mass)
    center = [count / mass if mass else 0 for count, mass in zip(targets.valid.sum(1), masses, strict=True)]
    terms = pos / max(targets.valid.sum(), 1), neg / max(sum(masses), 1), np.mean(center)
    return np.multiply(term_weights, terms)
