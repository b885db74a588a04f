"""Compares contenders within each round, so that a change in the machine's load cancels out."""

from collections.abc import Callable, Iterator

from contenders import Contender, Timing

# One contender's figure in each round.
Figures = list[float]


def over(ours: Figures, *theirs: Figures) -> Figures:
    """Against whichever of theirs is fastest over all rounds."""
    return [one / other for one, other in zip(ours, max(theirs, key=sum), strict=True)]


def ratios(rounds: dict[Contender, list[Timing]]) -> Iterator[tuple[str, Figures]]:
    """Each comparison whose contenders were timed."""
    by_name = {contender.name: contender for contender in rounds}

    def reader(figure: Callable[[Timing], float]) -> Callable[[str], Figures]:
        return lambda name: [figure(timing) for timing in rounds[by_name[name]]]

    prompt, decode = reader(lambda timing: timing.prompt), reader(lambda timing: timing.decode)

    def streamed(name: str) -> Figures:
        return [rate * by_name[name].size() for rate in decode(name)]

    w8a8, q8 = "ortq `w8a8`", "llama.cpp Q8_0"
    yield "`w8a8` decode against Q8_0", over(decode(w8a8), decode(q8))
    yield "`w8a8` bytes streamed a second, against the float model's", over(streamed(w8a8), streamed("ortq `float`"))
    yield "`w8a8` prompt against Q8_0", over(prompt(w8a8), prompt(q8))
    for name in by_name:
        if name.startswith(f"{w8a8}, kernel"):
            yield f"{name.removeprefix('ortq ')}: prompt against Q8_0", over(prompt(name), prompt(q8))
    if (narrow := f"{q8}, AVX2 alone") in by_name:
        yield "`w8a8` prompt against Q8_0, both on AVX2 alone", over(prompt(f"{w8a8}, kernel `avx2`"), prompt(narrow))
    four_bit = decode("onnxruntime-genai int4"), decode("llama.cpp Q4_0")
    yield "`w4` decode against the faster of genai int4 and Q4_0", over(decode("ortq `w4`"), *four_bit)
    if (stock := f"{w8a8}, stock kernels") in by_name:
        yield "`w8a8` decode on stock kernels against genai int8", over(decode(stock), decode("onnxruntime-genai int8"))
        for variant in ["for `x86-vnni`", "for `x86-vnni` with few nodes"]:
            signed = decode(f"{w8a8} {variant}, stock kernels")
            yield f"The same {variant}", over(signed, decode("onnxruntime-genai int8"))
        presets = [f"ortq `{preset}`" for preset in ["w8a8", "w8", "w4"]]
        gains = [over(rate(name), rate(f"{name}, stock kernels")) for name in presets for rate in [prompt, decode]]
        yield "ortq's kernels against stock: the worst preset, prompt or decode", min(gains, key=sum)
