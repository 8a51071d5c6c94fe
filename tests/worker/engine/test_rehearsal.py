"""A rehearsal leaves nothing behind that the build could find."""

from dbt.adapters.factory import get_adapter

from tests.worker.in_process import with_parsed
from tests.worker.tables import models

MEDDLES = """
{% do graph.setdefault('notes', {}).update({'rate': 1}) %}{% do graph.kept.lists[0].append(2) %}
{% for node in graph.nodes.values() %}{% do node.config.update({'alias': 'x'}) %}{% endfor %}
{% do var('regions').append('us') %}
{% do adapter.add_query('delete from feed') %}{% do adapter.cache_dropped(this) %}
{{ graph.notes.rate }} {{ graph.kept | tojson }}
"""


def test_it_changes_neither_the_graph_nor_a_var_nor_the_warehouse(job):
    job.new_project(models(one="select 1 as id"), "vars: {regions: [eu]}").rows("create table feed as select 1")

    def use(engine):
        graph, adapter, dropped = engine.task.manifest.flat_graph, get_adapter(engine.task.config), []
        graph["kept"], adapter.cache_dropped = {"lists": [[1]]}, dropped.append
        rehearsal = engine.rehearse("model.tiny.one", [MEDDLES, "{{ var('regions') }}"])
        left = "notes" in graph, graph["kept"], graph["nodes"]["model.tiny.one"]["config"]["alias"], dropped
        return [" ".join(sql.split()) for sql in rehearsal.statements], rehearsal.is_exact, left

    statements, is_exact, left = with_parsed(job, use)
    assert (statements, is_exact) == (["delete from feed", '1 {"lists": [[1, 2]]}', "['eu']"], False)
    assert left == (False, {"lists": [[1]]}, None, [])
    assert job.rows("from feed") == [(1,)]
