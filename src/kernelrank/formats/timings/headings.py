"""What a timing table's headings say about its columns, before any value is looked at."""

import re
from functools import lru_cache

from kernelrank.formats.cells import squash, words
from kernelrank.formats.spellings import is_field, names_commands

US_PER_UNIT = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}
FLOPS_PER_US = {"gflops": 1e3, "tflops": 1e6}
UNITS = (*US_PER_UNIT, *FLOPS_PER_US)

_UNIT_WORDS = {
    word: unit
    for unit, others in {
        "ns": "nsec nanos nanoseconds",
        "us": "usec usecs micros microseconds",
        "ms": "msec msecs millis milliseconds",
        "s": "sec secs seconds",
        "gflops": "",
        "tflops": "",
    }.items()
    for word in (unit, *others.split())
}
_TIME_WORDS = ("time", "times", "timing", "latency", "duration", "elapsed", "runtime")
# Of several times, the first kind here that a table has is taken.
_STATISTICS = ("", "median med p50", "robust", "mean avg average", "min best")
_NOT_THE_KERNEL = re.compile(
    r"max|worst|std|stddev|stdev|sd|var|mad|iqr|ci|p\d+|total|compile|build|setup|warmup|tuning|wall|host|"
    r"ref|reference|baseline|winner|peak|predicted|pred|start|end|stamp|limit|timeout"
)

# Best first.
INSTANCE_NAMES = (
    "instance", "instancename", "instancelabel", "kernelname", "kernel", "solver", "solvername", "solution",
    "solutionname", "perfconfig", "config", "configname", "configuration", "candidate", "variant", "label", "impl",
    "implementation", "instanceid", "kernelid", "solverid", "solutionindex", "solutionid", "solidx", "configid",
    "candidateid", "name",
)  # fmt: skip

_EXACT = {
    name: role
    for role, names in {
        "status": "status result outcome state",
        "ran": "succeeded success ran supported",
        "correct": "valid isvalid ok isok passed correct iscorrect verified numericallyvalid validation "
        "verification verify validated check",
        "wrong": "wrong iswrong incorrect mismatch mismatches errors numerrors nerrors",
        "failed": "failed fail crashed error errormessage errormsg exception",
        "err_pct": "errpct errorpct errpercent errorpercent mismatchpct",
        "err_ratio": "errratio errorratio relerr relerror relativeerror maxrelerr maxrelerror",
        "samples": "samples nsamples numsamples iters iterations niter repeats reps",
        "reason": "reason skipreason",
        "device": "device devicename gpu gpuname product",
        "arch": "arch devicearch gpuarch gfx gcnarchname architecture chip",
        "cu_count": "cucount cunum numcu numcus cus computeunits smcount devicecucount",
        "partition": "partition partitionmode",
        "compiler": "compiler compilerversion",
        "runtime": "rocm rocmversion hipversion cudaversion runtimeversion",
        "revision": "revision selectorrevision",
        "outcome": "rank best isbest winner score converged spread noise cv flop bytes nonzero temp clock "
        "weight lowerbound candidates selected chosen fastest cycles",
        "bookkeeping": "run job seed date day host hostname node user note notes remark remarks comment comments "
        "description source file "
        "model network layer case problem problemname shape benchmark commit trial repeat rep round row card "
        "tag suite split fold version toolchain flags measuredat collectedat createdat indexlevel0",
    }.items()
    for name in names.split()
}
_OUTCOME_WORDS = re.compile(
    r"[gt]flops|tops|bw|bandwidth|gbs|gbps|gb|tb|throughput|workspace|std|stddev|stdev|speedup|slowdown|regret|"
    r"vs|over|efficiency|util|utilization|utilisation|power|watts|energy|temperature|mhz|winner|samples"
)
_BOOKKEEPING_WORDS = re.compile(r"id|idx|index|uuid|hash|timestamp|date|unnamed|run|path")
_ERROR_WORDS = re.compile(r"err\d*|error|diff|mismatch|mismatched")
_KNOB_WORDS = re.compile(
    r"tile|block|blk|b[mnk]|warps?|waves?|stages|split|splitk|ksplit|unroll|vector|vec|pipeline|algorithm|algo|"
    r"family|prefetch|swizzle|mfma|kpack|registers|regs|vgprs?|lds|shared|spills?|threads|ctas|scheduler|"
    r"persistent|cluster|workgroup|nonkdim|tma"
)
_KNOB_NAMES = re.compile(
    r"group(size)?[mn]|cachemodifier|(kernel|lib|backend|impl|solver|instance)(type|kind|class|version)"
)
_PROBLEM_WORDS = re.compile(
    r"stage|dtype|type|layout|direction|batch|tokens?|seq|seqlen|heads?|dim|hdim|hidden|experts?|topk|causal|"
    r"mask|window|dropout|bias|activation|act|alpha|beta|outdtype|trans|doweight|g1u1"
)
_PREFIXES = {"kernel.": "knob", "knob.": "knob", "id.": "id", "problem.": "problem", "q.": "problem"}


def unit_of(word: str) -> str | None:
    return _UNIT_WORDS.get(squash(word))


@lru_cache(maxsize=4096)
def time_heading(name: str) -> tuple[str, int] | None:
    """If `name` heads the kernel's time or speed: its unit, which may be empty, and its rank among such."""
    parts = list(words(name))
    if len(parts) == 1 and (joined := re.fullmatch(rf"(\w*?)({'|'.join(_TIME_WORDS)})([num]s)?s?", parts[0])):
        parts = [part for part in joined.groups() if part]
    timed = any(part in _TIME_WORDS for part in parts)
    units = [_UNIT_WORDS[part] for part in parts if part in _UNIT_WORDS and (part != "s" or timed)]
    if not (timed or units) or any(_NOT_THE_KERNEL.fullmatch(part) for part in parts):
        return None
    unit = units[0] if units else ""
    rank = max(place for place, names in enumerate(_STATISTICS) if not names or {*names.split()} & {*parts})
    return unit, rank + 10 * (not unit) + 20 * (unit in FLOPS_PER_US)


def bare(name: str) -> str:
    """A heading without the prefix that states its role."""
    return next((name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix)), name)


def role_of(name: str) -> str:
    """The role that a heading states, or empty text. A problem's fields are known by `spellings`."""
    if prefix := next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None):
        return _PREFIXES[prefix]
    key, parts = squash(name), words(name)
    if key in INSTANCE_NAMES:
        return "instance"
    if key in _EXACT:
        return _EXACT[key]
    if time_heading(name):
        return "time"
    if any(map(_ERROR_WORDS.fullmatch, parts)):
        return "err_pct" if "pct" in parts else "error_size"
    if any(_OUTCOME_WORDS.fullmatch(part) or part in (*_TIME_WORDS, "us", "ms", "ns") for part in parts):
        return "outcome"
    if name.startswith("device.") or re.fullmatch(r"column \d+", name):
        return "bookkeeping"
    return "bookkeeping" if not parts or any(map(_BOOKKEEPING_WORDS.fullmatch, (parts[0], parts[-1]))) else ""


def leaning(name: str) -> str:
    """`knob` or `problem` if a heading sounds like one. Only the values can settle it."""
    key, parts = squash(name), words(name)
    if key in ("m", "n", "k", "e", "biasvector"):
        return "problem"
    if any(map(_KNOB_WORDS.fullmatch, parts)) or _KNOB_NAMES.fullmatch(key):
        return "knob"
    return "problem" if any(map(_PROBLEM_WORDS.fullmatch, parts)) else ""


def is_known(name: str) -> bool:
    """Whether a cell reads as a heading of a timing table or a shape list."""
    return len(name) < 40 and (
        is_field(name)
        or names_commands(name)
        or squash(name) in (*INSTANCE_NAMES, "sizei", "sizej")
        or bool(time_heading(name))
    )
