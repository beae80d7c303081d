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
