"""Times GPT-2's decoding and prefill, for pytorch_side.py, as dtlua_models.lua times dtlua's."""

import inspect
import time

import torch
from pytorch_timing import measure_call, report, slowest


def time_decoding(work, start_decoder, prompt, expected):
    """start_decoder() gives step(ids), which feeds ids to the model and returns the likeliest next one."""

    def decode():
        step = start_decoder()
        ids = [step(prompt)]
        start = time.perf_counter()
        while len(ids) < len(expected):
            ids.append(step(ids[-1:]))
        seconds = slowest(time.perf_counter() - start)
        if ids != expected:
            raise RuntimeError(f"decoding gave {ids}, not {expected}")
        return seconds / (len(ids) - 1)

    decode()
    report("sample", work, decode())


def run_own_gpt2(work, folder, prompt, expected, mesh, seconds):
    import pytorch_gpt2

    by_hand = work.endswith(":plain")
    model = pytorch_gpt2.load(folder, mesh, by_hand)

    def start_decoder():
        return model.start_decoder(len(prompt) + len(expected))

    def prefill():
        if start_decoder()(prompt) != expected[0]:
            raise RuntimeError("prefill gave the wrong id")

    if work == "prefill":
        measure_call(work, prefill, seconds)
    else:
        with torch.inference_mode(by_hand), torch.no_grad():
            time_decoding(work, start_decoder, prompt, expected)


def run_transformers(folder, prompt, expected, device="cpu"):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).eval()
    report("version", "transformers", transformers.__version__)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def start_decoder():  # a bare loop, which spares transformers the overhead of generate()
        options = {keyword: transformers.DynamicCache(), "use_cache": True}

        def step(ids):
            logits = model(torch.tensor([ids], device=device), **options).logits
            return logits[0, -1].argmax().item()

        return step

    with torch.inference_mode():
        time_decoding("gpt2", start_decoder, prompt, expected)
