"""Where the built-in catalogs' files are."""

from pathlib import Path

from kernelrank.backends.compiled.targets import Target

KERNELS = Path(__file__).parent / "kernels"


def builtin_names() -> list[str]:
    return sorted(
        {path.name.partition(".")[0] for path in KERNELS.glob("*.toml")} - {"checks", "typed_checks"}
    )


def builtin_path(name: str, target: Target) -> Path:
    return KERNELS / f"{name}.{'cpu' if target.kind == 'cpu' else 'gpu'}.toml"
