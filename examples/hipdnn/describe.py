"""Write hipDNN descriptors for one of kernelrank's catalogs, to try `kernelrank ship` without hipDNN.

    python examples/hipdnn/describe.py conv_dgrad examples/hipdnn/descriptors   # a built-in CPU catalog
    python examples/hipdnn/describe.py model.krm DIR                            # the catalog of a model

The engine's matcher and launcher are only names, so hipDNN could load this tree but could not run it.
"""

import json
import sys
import uuid
from pathlib import Path

from kernelrank.backends.compiled.lookup import read_catalog
from kernelrank.models import load

TYPES = {bool: "bool", int: "int", float: "float", str: "string"}
BLANKS = {bool: False, int: -1, float: -1.0, str: ""}  # for an instance that lacks the knob


def describe(catalog, folder):
    def id_of(part):
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"kernelrank.example.{catalog.op}.{part}"))

    def header(part, name):
        return {"version": "1.0", "id": id_of(part), "name": name}

    values = {
        name: [i.knobs[name] for i in catalog.instances if name in i.knobs] for name in catalog.knob_names
    }
    kinds = {name: float if float in map(type, seen) else type(seen[0]) for name, seen in values.items()}
    kernels = [
        header(instance.label, instance.label)
        | {
            "kernel_source": {
                "kind": "embedded_source",
                "source_file": "example.cpp",
                "entry_point": instance.label,
            }
        }
        | {"metadata": dict(instance.knobs), "priority": int(instance.priority)}
        for instance in catalog.instances
    ]
    symbol = f"example.{catalog.op}"
    documents = {
        "ued": header("ued", f"example:{catalog.op}")
        | {"graph_match": {"native": f"{symbol}.graph_match"}, "metadata": id_of("kmd")}
        | {"sort_kernel_catalog": {"default": [id_of("uhd")]}, "knobs": list(kinds)},
        "kmd": header("kmd", "fields")
        | {
            "fields": [
                {"name": name, "type": TYPES[kind], "default_value": BLANKS[kind]}
                for name, kind in kinds.items()
            ]
        },
        "umd": header("umd", "matcher") | {"scope": "kernel", "match_symbol": f"{symbol}.kernel_match"},
        "udd": header("udd", "launcher") | {"dispatch_symbol": f"{symbol}.dispatch"},
        "uhd": header("uhd", "fallback") | {"adapter": "static_order", "static_order": {}},
        "kdp": header("kdp", "kernels")
        | {
            "engine": id_of("ued"),
            "dispatch": id_of("udd"),
            "matchers": [id_of("umd")],
            "kernelDescriptors": [],
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"    {json.dumps(kernel)}" for kernel in kernels)
    for kind, document in documents.items():
        text = json.dumps(document, indent=2).replace('Descriptors": []', f'Descriptors": [\n{lines}\n  ]')
        (folder / f"{catalog.op}.{kind}.json").write_text(text + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    _, source, out = sys.argv
    describe(load(source).catalog if source.endswith(".krm") else read_catalog(source, "cpu"), Path(out))
