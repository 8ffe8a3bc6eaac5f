"""From a trained network to detections, scores and exported models."""
