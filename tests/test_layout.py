import graphlib

import grimp


def test_no_import_cycle_even_within_a_layer():
    graph = grimp.build_graph("omni", "stages", "deployments", cache_dir=None)
    graphlib.TopologicalSorter(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    ).prepare()
