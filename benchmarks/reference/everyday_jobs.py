"""The other side of `benchmarks.everyday`."""

from benchmarks import workload
from benchmarks.workers import Job, serve


def features() -> Job:
    import torch
    import transformers

    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    pixels = torch.from_numpy(workload.normalized_square().transpose(0, 3, 1, 2).copy())

    @torch.inference_mode()
    def job() -> float:
        return model(pixels).last_hidden_state[:, 1:].abs().mean().item()

    return job


if __name__ == "__main__":
    serve({"features": features})
