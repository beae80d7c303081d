import pytest

from runtime import PromptError, read_prompts


@pytest.mark.parametrize(
    "content",
    [
        "sofa, couch\ncafé\n",
        "\ufeffsofa, couch\r\n\r\n café \r\n",
        "# mine\nsofa;couch\ncafé;",
        '"sofa"\t"couch"\rcafé',
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, content):
    (tmp_path / "classes.txt").write_bytes(content.encode())
    assert read_prompts(tmp_path / "classes.txt") == {"sofa": ["sofa", "couch"], "café": ["café"]}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_prompt_file_in_another_encoding_is_named_as_such(tmp_path, encoding):
    (tmp_path / "classes.txt").write_text("café\n", encoding)
    with pytest.raises(PromptError, match="not UTF-8"):
        read_prompts(tmp_path / "classes.txt")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.yaml", "path: ../set\ntrain: images/train\nnc: 3\nnames: ['cat', no, red mug]  # three\n"),
        ("data.YML", "train: [a, b]\nnames:\n  1: no\n  0: cat\n  2: red mug\n"),
        ("data.txt", "path: set\nnames:\n  - cat\n  - no\n  - red mug\n"),
        ("list.yaml", "- cat\n- no\n- red mug\n"),
        ("list.json", '\ufeff[\r\n\t"cat",\r\n\t"no",\r\n\t"red mug"\r\n]'),
        ("list.txt", "['cat', 'no', 'red mug']"),
        ("ids.json", '{"0": "cat", "2": "red mug", "1": "no"}'),
        ("table.csv", "id,name\n0,cat\n1,no\n2,red mug\n"),
        ("table.csv", "Class Name;Class ID;Colour\nno;1;blue\ncat;0;red\n;;\nred mug;2;\n"),
        ("table.csv", ",name,supercategory\n0,cat,animal\n1,no,word\n2,red mug,thing\n"),
        ("table.csv", "0,cat\n1,no\n2,red mug\n"),
        ("table.tsv", "cat\t0\nno\t1\nred mug\t2\n"),
        ("numbered.txt", "0 cat\n1 no\n2 red mug\n"),
        ("numbered.txt", "0: cat\n1: no\n2: red mug\n"),
    ],
)
def test_lists_and_tables_keep_their_ids(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert list(read_prompts(tmp_path / name).items()) == [(each, [each]) for each in ("cat", "no", "red mug")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", '{"sofa": ["couch", "settee"], "cat": []}'),
        ("a.yaml", "- [sofa, couch, settee]\n- cat"),
        ("a.csv", 'name,synonyms\nsofa,"couch, settee"\ncat,\n'),
        ("a.csv", "id,name,synonyms\n0,sofa,couch|settee\n1,cat,\n"),
    ],
)
def test_synonyms_in_lists_and_tables(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_prompts(tmp_path / name) == {"sofa": ["sofa", "couch", "settee"], "cat": ["cat"]}


@pytest.mark.parametrize("names", [["2 euro coin", "5 euro note"], ["0", "1", "2"], ["label", "box"], ["7 up"]])
def test_names_that_only_look_like_ids_or_headers(tmp_path, names):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert list(read_prompts(tmp_path / "classes.txt")) == names


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,name\n1,cat\n2,dog\n", "count from 0"),
        ("a.txt", "1. cat\n2. dog\n", "count from 0"),
        ("a.yaml", "names:\n  0: cat\n  5: dog\n", "count from 0"),
        ("a.csv", "label\ncat\ndog\n", "header or a class"),
        ("a.csv", "My classes\nid,name\n0,cat\n", "header or a class"),
        ("a.csv", "id,name\n0,cat\n1,\n", "nothing under 'name'"),
        ("a.csv", "Nummer;Klasse\n0;Katze\n1;Hund\n", "id or number"),
        ("a.txt", "n02123045 tabby\nn02084071 dog\n", "id or number"),
        ("a.yaml", "path: set\ntrain: images\n", "not clear which part"),
        ("a.yaml", "names: [cat, dog", "Cannot read"),
        ("a.json", '{"categories": [{"id": 1, "name": "cat"}]}', "--labels"),
        ("a.json", '["crane", "Crane", "cat"]', "twice"),
        ("a.json", "[]", "no classes"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(PromptError, match=cause):
        read_prompts(tmp_path / name)
