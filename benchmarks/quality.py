"""What each precision costs in perplexity and KL divergence, in Headrace and in llama.cpp, on the same tokens.

    python -m benchmarks.quality [--rows int4 ...] [--windows 16]

The text is Lewis Carroll's "Alice's Adventures in Wonderland" (1865, public domain), as the Canterbury corpus has it.
It is fetched with the source package of Brotli. llama.cpp's scores are computed once, and kept.
"""

import argparse
import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from benchmarks import peer
from headrace.config.model_args import ModelArgs
from headrace.core.sampling import LogprobOptions
from headrace.core.step import PromptLogprobsRequest, ScheduledRequest, StepPlan, pages_for
from headrace.models.source import locate
from headrace.models.weights.tensors import weight_files
from headrace.runner.host import usable_threads
from headrace.runner.load import load_model
from headrace.text.tokenizer import load_tokenizer

MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW: Final = 512  # tokens per perplexity window. As in llama-perplexity, the first half is only context.
MAX_WINDOWS: Final = 64  # the book fills a few more
SCORED: Final = WINDOW // 2 - 1
TOP_K: Final = 256  # top-k tokens kept from each distribution

GGUF_KINDS: Final = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
# Headrace's flags, and the file that llama.cpp runs beside them.
FLAG_ROWS: Final[dict[str, tuple[dict[str, Any], str]]] = {
    "16-bit": ({}, "F16"),
    "kv-int8": ({"kv_cache_dtype": "int8"}, "Q8_0"),
    "int8": ({"quantization": "int8"}, "Q8_0"),
    "int4": ({"quantization": "int4"}, "Q4_0"),
}
ROWS: Final = (*FLAG_ROWS, *GGUF_KINDS)
DEFAULT_ROWS: Final = ("kv-int8", "int8", "int4")


@dataclass(frozen=True)
class Scores:
    windows: NDArray[np.int32]  # [windows, WINDOW]
    losses: NDArray[np.float64]  # the mean negative logprob in each window
    listed: NDArray[np.int32]  # [windows, SCORED, LISTED]
    logprobs: NDArray[np.float32]  # of `listed`

    def first(self, count: int) -> "Scores":
        return Scores(*(values[:count] for values in vars(self).values()))

    @property
    def perplexity(self) -> float:
        return float(np.exp(self.losses.mean()))

    def divergence_from(self, base: "Scores") -> float:
        """Returns the mean KL divergence.

        Tokens outside either top-k list are pooled, which slightly underestimates it.
        """
        total, sides = 0.0, (base.listed, self.listed, base.logprobs, self.logprobs)
        for base_ids, ids, base_logprobs, logprobs in zip(*(side.reshape(-1, TOP_K) for side in sides), strict=True):
            _, in_base, in_own = np.intersect1d(base_ids, ids, assume_unique=True, return_indices=True)
            p, q = _with_rest(base_logprobs[in_base]), _with_rest(logprobs[in_own])
            total += float(p @ np.log(p / q))
        return total / (len(self.windows) * SCORED)

    def excess_over(self, other: "Scores") -> str:
        """Formats the relative increase in perplexity, with its standard error over the windows."""
        gaps = self.losses - other.losses
        return f"{np.expm1(gaps.mean()):+.2%} ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.2%}"


def _with_rest(logprobs: NDArray[np.float32]) -> NDArray[np.float64]:
    listed = np.exp(logprobs, dtype=np.float64)
    shares: NDArray[np.float64] = np.append(listed, max(1 - listed.sum(), 1e-6))  # rounding can leave nothing
    return shares / float(shares.sum())


def book() -> str:
    text = (peer.source_package("Brotli", "1.1.0") / "tests/testdata/alice29.txt").read_text(encoding="ascii")
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    return "\n\n".join(paragraph for paragraph in paragraphs if re.search("[a-z]", paragraph))


def peer_scores(folder: Path, kind: str, count: int, threads: int) -> Scores:
    """Returns llama.cpp's scores for the first `count` windows. A cached longer run is reused."""
    gguf = peer.converted_model(folder, kind)
    runs = [gguf.with_suffix(f".quality-{peer.VERSION}-{size}x{WINDOW}.npz") for size in range(count, MAX_WINDOWS + 1)]
    kept = next(filter(Path.exists, runs), runs[0])
    if not kept.exists():
        print(f"Scoring {kind} with llama-perplexity", flush=True)
        with tempfile.TemporaryDirectory(dir=gguf.parent) as scratch:  # for 25 MB of logprobs a window
            text, saved, done = (Path(scratch, name) for name in ("text", "logprobs", "scores.npz"))
            text.write_text(book())
            options = ("-c", WINDOW, "-b", WINDOW, "--chunks", count, "-t", threads, "--kl-divergence-base", saved)
            output = peer.run(peer.built("llama-perplexity"), "-m", gguf, "-f", text, *options)
            np.savez(done, **vars(_read_peer(output, saved, load_tokenizer(str(gguf)).encode(""))))
            done.rename(kept)
    with np.load(kept) as arrays:
        return Scores(**arrays).first(count)


def _read_peer(output: str, saved: Path, bos: list[int]) -> Scores:
    """Losses come from the running perplexity that it prints, since the saved logprobs are cut off at about -16."""
    running = np.log([float(value) for value in re.findall(r"\[\d+\](\d+\.\d+),", output)])
    losses = np.diff(running * np.arange(1, len(running) + 1), prepend=0)
    with saved.open("rb") as file:
        _, vocabulary, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        windows = np.fromfile(file, np.int32, count * WINDOW).reshape(count, WINDOW)
        windows[:, : len(bos)] = bos
        row = np.dtype([("scale", "f4"), ("floor", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
        listed, logprobs = [], []
        for _ in windows:
            rows = np.fromfile(file, row, SCORED)
            listed.append(np.argpartition(rows["steps"], -TOP_K)[:, -TOP_K:].astype(np.int32))
            steps = np.take_along_axis(rows["steps"], listed[-1], axis=1)
            logprobs.append(rows["floor"][:, None] + rows["scale"][:, None] * steps)
    return Scores(windows, losses, np.array(listed), np.array(logprobs))


def headrace_scores(args: ModelArgs, windows: NDArray[np.int32]) -> Scores:
    model, pages = load_model(args), (list(range(pages_for(WINDOW))),)
    losses, tops = [], []
    for allocation, tokens in enumerate(windows.tolist()):
        scoring = PromptLogprobsRequest(WINDOW // 2, tokens[-SCORED:])
        scheduled_req = ScheduledRequest(
            0, allocation, 0, tokens[:-1], pages, None, LogprobOptions(top=TOP_K), prompt_logprobs=scoring
        )
        scored = model.launch(StepPlan([scheduled_req], "default")).result().prompt_logprobs[0]
        losses.append(-np.mean([score.logprob for score in scored]))
        tops.append(np.array([score.top for score in scored], np.float32))
    listed, logprobs = np.moveaxis(np.array(tops), -1, 0)
    return Scores(windows, np.array(losses), listed.astype(np.int32), logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=DEFAULT_ROWS, help="a capital names a GGUF file")
    parser.add_argument("--windows", type=int, choices=range(2, MAX_WINDOWS + 1), default=32, metavar="N")
    parser.add_argument("--threads", type=int, default=usable_threads()[0])
    args = parser.parse_args()
    source = locate(args.model, None, weight_files)
    source.fetch(["tokenizer.json", *weight_files(source.folder)])
    launch = partial(ModelArgs, device="cpu", threads=args.threads, max_total_tokens=WINDOW, context_length=WINDOW)

    base = peer_scores(source.folder, "F16", args.windows, args.threads)
    print(f"{args.windows * SCORED:,} tokens. KL divergence is from llama.cpp's F16, at {base.perplexity:.3f}.\n")
    print("| Headrace | Perplexity | KL | llama.cpp | Perplexity | KL | Headrace's perplexity over llama.cpp's |")
    print("|---" * 7 + "|", flush=True)
    for row in args.rows:
        flags, kind = FLAG_ROWS.get(row, ({}, row))
        path = source.folder if row in FLAG_ROWS else peer.converted_model(source.folder, kind)
        theirs = peer_scores(source.folder, kind, args.windows, args.threads)
        ours = headrace_scores(launch(model_path=str(path), **flags), base.windows)
        own, other = (f"{side.perplexity:.3f} | {side.divergence_from(base):.4f}" for side in (ours, theirs))
        print(f"| {row} | {own} | {kind} | {other} | {ours.excess_over(theirs)} |", flush=True)


if __name__ == "__main__":
    main()
