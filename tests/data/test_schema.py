import duckdb
import pytest

from taillens_data.database import FILE_NAME, Database
from taillens_data.errors import InputError
from taillens_data.schema import MIGRATIONS, RUN_TABLES
from taillens_data.store import Store
from taillens_data.window import Window
from tests.data.rows import FULL

NEXT = (*MIGRATIONS, "ALTER TABLE requests ADD COLUMN added INTEGER DEFAULT 7")


@pytest.fixture
def folder(tmp_path):
    with Store(tmp_path) as store:
        store.import_rows(FULL, "run")
    return tmp_path


@pytest.mark.parametrize("read_only", [False, True])
def test_an_older_store_is_migrated_with_its_rows(folder, read_only):
    database = Database(folder, read_only=read_only, migrations=NEXT)
    with database.reading() as cursor:
        assert cursor.execute("SELECT model, added FROM requests").fetchall() == [("modèle", 7)]
    database.close()


def test_a_failed_migration_leaves_the_old_version_whole(folder):
    with pytest.raises(duckdb.Error):
        Database(folder, migrations=(*NEXT, "DROP TABLE steps; SELECT missing"))
    with Store(folder) as store:
        assert store.read("run", Window()) == FULL


@pytest.mark.parametrize("read_only", [False, True])
def test_a_newer_store_is_refused_by_name(folder, read_only):
    Database(folder, migrations=NEXT).close()
    with pytest.raises(InputError, match=rf"{FILE_NAME} has schema version {len(NEXT)}, written by taillens"):
        Store(folder, read_only=read_only)


def test_other_files_are_refused_and_left_alone(tmp_path):
    path = tmp_path / FILE_NAME
    path.write_text("notes")
    with pytest.raises(InputError, match="cannot be opened"):
        Store(tmp_path)
    assert path.read_text() == "notes"
    path.unlink()
    with duckdb.connect(path) as other:
        other.execute("CREATE TABLE mine (x INTEGER)")
    with pytest.raises(InputError, match="not a taillens store"):
        Store(tmp_path)


def test_deleting_a_run_covers_every_table_that_names_one(folder):
    with duckdb.connect(folder / FILE_NAME) as connection:
        query = "SELECT table_name FROM duckdb_columns() WHERE column_name = 'run_id'"
        assert {name for (name,) in connection.execute(query).fetchall()} == {*RUN_TABLES, "files"}
