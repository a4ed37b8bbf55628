"""The shape of the source."""

from collections import Counter

import grimp
import networkx as nx

IMPORTS = grimp.build_graph("onnxjit", cache_dir=None)


def test_no_files_import_each_other_in_a_circle():
    edges = {name: IMPORTS.find_modules_directly_imported_by(name) for name in IMPORTS.modules}
    circles = nx.strongly_connected_components(nx.DiGraph(edges))
    assert [sorted(circle) for circle in circles if len(circle) > 1] == []


def test_no_folder_is_a_heap_of_files():
    files = (name for name in IMPORTS.modules if not IMPORTS.find_children(name))
    counts = Counter(name.rpartition(".")[0] for name in files)
    crowded = {folder for folder, count in counts.items() if count > 14}
    assert crowded <= {"onnxjit.lowering.ops", "onnxjit.lowering.cpu.kernels"}
