"""Times transformers' ResNet-50 for pytorch_side.py, as "resnet:IMAGES", and with ":channels-last" in that format."""

import torch
import transformers
from pytorch_timing import measure_call


def time_forward(work, folder, seconds):
    transformers.logging.disable_progress_bar()
    layout = torch.channels_last if work.endswith("channels-last") else torch.contiguous_format
    model = transformers.ResNetForImageClassification.from_pretrained(folder).eval().to(memory_format=layout)
    x = torch.randn(int(work.split(":")[1]), 3, 224, 224).contiguous(memory_format=layout)
    with torch.inference_mode():
        measure_call(work, lambda: model(x), seconds)
