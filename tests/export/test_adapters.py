"""The open detector's adapters: the shipped ones, merging, training, and the build's options."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from box_kernels import pairwise_iou
from export import train_adapters
from export.adapting import loop
from export.adapting.photos import Photo, gather, teaching_words
from export.adapting.pruning import Neurons
from export.adapting.student import Student, new_student
from export.adapting.teacher import Lesson, Objects, Teacher
from export.adapting.views import Views
from export.checkpoints import fetch, weights_digest
from export.models.adapters import merge
from export.models.owl import load_image_tower
from export.options import ADAPTERS, HEAD, OWL, BuildOptions
from export.parts import open_detector_files
from export.records import ADAPTERS_FILE, HEAD_FILE
from runtime import Engine, Example, InputError, PromptError
from runtime.bundle import Bundle
from runtime.bundle.settings import OwlSettings
from runtime.cli import main
from runtime.datasets.coco import LabelledImage
from runtime.media.images import read_image
from runtime.pipeline.patches import cut_patches
from tests.support.checks import CAT, CUP
from tests.support.small_owl import small_owlv2

SMALL = OwlSettings(None, None, 16, 10, [])
RED = np.float32([[40, 30, 140, 90]])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    small_owlv2(folder := tmp_path_factory.mktemp("owlv2"))
    return folder


@pytest.fixture
def views(tmp_path):
    """Of a grey photo with a red rectangle, which both the labels and the teacher box."""
    photo = Image.new("RGB", (240, 160), "grey")
    photo.paste("red", RED[0].astype(int).tolist())
    photo.save(tmp_path / "red.png")
    image = LabelledImage(0, tmp_path / "red.png", RED, np.zeros(1, np.int64), np.zeros(1, bool), "")
    lesson = Lesson(Photo(image, frozenset([0])), Objects(RED + 2, np.eye(1, 33, dtype=np.float32)))
    return Views([lesson], np.eye(4, 32, dtype=np.float32), SMALL, seed=0)


def outputs(image, photo, settings=SMALL, count=48):
    cut = cut_patches(read_image(photo), settings, count)
    with torch.no_grad():
        return image(torch.from_numpy(cut.pixels), torch.from_numpy(cut.places)), cut.extent


def test_the_shipped_adapters_are_small_and_leave_the_scores_photos_unseen(bundle):
    record, head = ADAPTERS_FILE.record(ADAPTERS), HEAD_FILE.record(HEAD)
    assert ADAPTERS.stat().st_size <= 10**7 and not set(record["trained_on"]) & set(head["held_out"])
    owl = Bundle.open(bundle).part("owl")
    assert owl.weights == weights_digest([fetch(OWL), ADAPTERS])
    assert set(record["trained_on"]) & set(head["trained_on"]) <= set(owl.settings.seen)
    assert "clothes_099" in record["trained_on"] and "clothes_099" not in owl.settings.seen, "a user's photo's name"


def test_merged_adapters_give_what_the_student_gave(small, coffee, tmp_path):
    torch.manual_seed(0)
    neurons = [Neurons(torch.arange(0, 64, step), torch.randn(32) / 10) for step in (1, 2)]
    student, merged = Student(plain := load_image_tower(small), neurons, torch.float32), load_image_tower(small)
    for each in student.parameters():
        each.data += torch.randn_like(each) / 20 * each.requires_grad
    ADAPTERS_FILE.save(tmp_path / "adapters.safetensors", student.adapters(), {})
    merge(merged, stored := load_file(tmp_path / "adapters.safetensors"))
    again = Student(plain, [each._replace(bias=0) for each in neurons], torch.float32)
    again.go_on_from(stored)
    expected, _ = outputs(student.image, coffee)
    assert (expected[1] - outputs(plain, coffee)[0][1]).abs().max() > 0.1
    for image in (merged, again.image):
        torch.testing.assert_close(outputs(image, coffee)[0], expected, atol=0.01, rtol=0)


def test_pruning_takes_the_neurons_that_never_vary_and_keeps_their_output(small, views, coffee, monkeypatch):
    plain = load_image_tower(small)
    for block in plain.blocks:
        block.mlp.fc1.weight[::2], block.mlp.fc1.bias[::2] = 0, 1
    monkeypatch.setattr("export.adapting.student.load_image_tower", lambda _: plain)
    monkeypatch.setattr("export.adapting.student.cpu_features", set)
    monkeypatch.setattr("export.adapting.student._PRUNING_BATCHES", 2)
    monkeypatch.setattr("export.adapting.pruning._MULTIPLE", 8)
    expected, _ = outputs(plain, coffee)
    adapters = new_student(small, None, 0.5, views, 48, torch.eye(4, 32)).adapters()
    assert adapters["blocks.0.kept"].tolist() == adapters["blocks.1.kept"].tolist() == list(range(1, 64, 2))
    merge(plain, adapters)
    torch.testing.assert_close(outputs(plain, coffee)[0], expected, atol=0.01, rtol=0)


def test_a_views_boxes_follow_its_pixels_through_mirrors_turns_and_mosaics(views):
    shapes = set()
    for number in range(80):
        patches, (width, height), targets, complete = views.view(number, 48)
        columns, rows = (10 * np.array([width, height]) / patches.extent[:2]).round().astype(int)
        pixels = patches.pixels[: patches.used].reshape(rows, columns, 16, 16, 3).swapaxes(1, 2)
        pixels = np.asarray(Image.fromarray(pixels.reshape(16 * rows, -1, 3)).resize((width, height))).astype(int)
        boxed = np.zeros((height, width), bool)
        for left, top, right, bottom in targets.boxes.round().astype(int):
            boxed[top:bottom, left:right] = True
        assert (boxed == (pixels[..., 0] - pixels[..., 1] > 90)).mean() > 0.96
        assert complete == [0] and (targets.class_ids == 0).all() and targets.embeddings[:, 0].all()
        shapes.add((width > height, len(targets.boxes) > 1))
    assert shapes >= {(True, False), (False, False), (True, True)}


def test_held_out_photos_are_never_taught_even_when_they_are_given_twice(folder):
    course = gather([folder], [folder / "images"], [], 5, seen={"cat"})
    assert [image.path.stem for image in course.held_out[str(folder)].images] == ["cup"]
    assert {each.image.path.stem for each in course.photos} == {"cat"}
    with pytest.raises(InputError, match="no photo to learn from"):
        gather([], [folder / "images"], [folder], 0, set())


def test_captions_add_words_and_a_file_in_another_encoding_is_refused(tmp_path):
    (file := tmp_path / "captions.txt").write_text("A blue sprocket on the cat.\r\n", "utf-8-sig")
    words = teaching_words({"pet": ["cat", "dog"]}, file)
    assert words[0] == ["cat", "dog"] and ["blue sprocket"] in words and ["cat"] not in words and ["the"] not in words
    file.write_text("A blue sprocket.", "utf-16")
    with pytest.raises(InputError, match="UTF-8"):
        teaching_words({}, file)


def test_the_teacher_boxes_an_unlabelled_photo(engines, folder):
    teacher, course = Teacher(engines["accurate"]), gather([], [folder / "images"], [], 0, set())
    words = teacher.words([["saucer"], ["giraffe"], ["cat"]])
    cat, cup = teacher.lessons(course.photos, teacher.trained, words)
    own = cat.photo.image.class_ids == teacher.trained.index("cat")
    assert pairwise_iou(cat.photo.image.boxes[own], [CAT]).max() > 0.7 and len(cat.photo.complete) == 80
    assert cup.objects.logits(words).max(0).argmax() == 0


def test_training_goes_on_from_the_bundle_learns_a_new_word_and_resumes(bundle, engines, folder, coffee, monkeypatch):
    labels, out, numbers, view = folder / "instances.json", folder / "mine.safetensors", [], Views.view
    labels.write_text(labels.read_text().replace('"name": "cup"', '"name": "zorblat"'))

    def counted(views, number, count):
        numbers.append(number // loop.VIEWS_A_STEP)
        if numbers[-1] == 5 and not (folder / "interrupted").exists():
            raise KeyboardInterrupt
        return view(views, number, count)

    monkeypatch.setattr(Views, "view", counted)
    monkeypatch.setattr(loop, "_SAVE_EVERY", 3)
    monkeypatch.setattr(loop, "_WARM_UP", 1)
    with pytest.raises(KeyboardInterrupt):
        train_adapters.main(out, [folder], holdout=0, steps=8, bundle=bundle)
    (folder / "interrupted").touch()
    numbers.clear()
    train_adapters.main(out, [folder], holdout=0, steps=8, bundle=bundle)
    assert sorted(set(numbers)) == [4, 5, 6, 7, 8] and not list(folder.glob("*.checkpoint"))
    assert {"cat", "cup", *ADAPTERS_FILE.record(ADAPTERS)["trained_on"]} == set(ADAPTERS_FILE.record(out)["trained_on"])

    teacher, odds = Teacher(engines["accurate"]), []
    for file in (ADAPTERS, out):
        merge(image := load_image_tower(fetch(OWL)), load_file(file))
        (boxes, embeddings, biases), extent = outputs(image, coffee, teacher.settings, 300)
        logits = (embeddings.numpy() @ teacher.words([["zorblat"]]).T + biases.numpy())[:, 0]
        odds.append(logits[pairwise_iou(boxes.numpy() * extent, [CUP])[:, 0] > 0.7].max())
    assert odds[1] > odds[0] + 1


def test_the_shipped_adapters_go_only_with_their_checkpoint(small):
    assert open_detector_files(BuildOptions(open_detector=str(fetch(OWL)))) == [fetch(OWL), ADAPTERS]
    assert open_detector_files(BuildOptions(open_detector=str(small))) == [small]
    assert open_detector_files(BuildOptions(adapters=False)) == [fetch(OWL)]
    with pytest.raises(InputError, match="is not a file of adapters"):
        open_detector_files(BuildOptions(adapters=HEAD))


def test_a_rebuild_keeps_the_choice_of_adapters_and_other_adapters_refuse_a_fitted_class(
    built, build_tiny, tmp_path, cat
):
    file = tmp_path / "mine.safetensors"
    ADAPTERS_FILE.save(file, {}, {"checkpoint": "another", "trained_on": []})
    with pytest.raises(InputError, match="another open detector"):
        build_tiny(adapters=file)
    ADAPTERS_FILE.save(file, {}, {"checkpoint": (plain := built.part("owl").weights), "trained_on": []})
    with Engine(built.folder) as engine:
        shown = engine.vocabulary({"mine": Example(cat)})
    assert plain != build_tiny(adapters=file).part("owl").weights == build_tiny().part("owl").weights
    with Engine(built.folder) as engine, pytest.raises(PromptError, match="fitted for another model"):
        engine.detect(cat, shown)
    with pytest.raises(SystemExit, match="not both"):
        main(["build", "--out", str(built.folder), "--adapters", str(file), "--no-adapters"])
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["build", "--out", str(built.folder), "--no-adapters"])
    assert (rebuilt := build_tiny()).part("owl").weights == plain and rebuilt.manifest.options["adapters"] is False
