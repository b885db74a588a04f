use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ortq_graph::{Attribute, DataType, Graph, Model, Node, Tensor, TensorType};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Written by `scripts/make_graph_fixture.py`.
pub fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/every_field.onnx")
}

fn initializer<'a>(model: &'a Model, name: &str) -> &'a Tensor {
    model.graph.constant_value(model.graph.find_value(name).unwrap()).unwrap()
}

fn holding(tensors: &[Tensor]) -> Model {
    let mut graph = Graph::new("test");
    for (index, tensor) in tensors.iter().enumerate() {
        let stored = graph.constant(&format!("w{index}"), tensor.clone());
        let read = graph.op("Identity", "read", [stored], []);
        graph
            .add_output(read, &format!("y{index}"), TensorType::any_shape(tensor.dtype()))
            .unwrap();
    }
    Model::new(graph)
}

fn with_external_data(folder: &Path) -> PathBuf {
    let path = folder.join("model.onnx");
    holding(&[Tensor::vector(vec![1.0f32; 1000])]).save(&path).unwrap();
    path
}

#[test]
fn load_and_save_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    Model::load(fixture()).unwrap().save(&path).unwrap();

    let markers =
        |path: &Path| fs::read(path).unwrap().windows(5).filter(|bytes| bytes == b"kept-").count();
    assert_eq!((markers(&fixture()), markers(&path)), (14, 14));
    let model = Model::load(&path).unwrap();
    assert_eq!(initializer(&model, "floats").to_f32().unwrap(), [1.5, -2.0]);
    assert_eq!(initializer(&model, "halves").to_f32().unwrap(), [0.5, -3.0]);
    assert_eq!(initializer(&model, "longs").to_i64().unwrap(), [-1, 1 << 40]);
    assert_eq!(initializer(&model, "bytes").to_vec::<i8>().unwrap(), [-128, 0, 127]);
    assert_eq!(initializer(&model, "nibbles").bytes().unwrap()[..], [0x78, 0x01]);
}

#[test]
fn saving_over_the_source_gives_the_same_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let path = with_external_data(folder.path());
    let files = || [fs::read(&path).unwrap(), fs::read(path.with_extension("onnx_data")).unwrap()];
    let before = files();
    Model::load(&path).unwrap().save(&path).unwrap();
    assert_eq!(files(), before);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn weights_beyond_four_gigabytes_are_found_without_reading_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = with_external_data(folder.path());
    // Ten digits take the place of the offset's one and of nine letters of the file's name.
    let (near, far) = (
        &b"\x6a\x1b\x0a\x08location\x12\x0fmodel.onnx_data\x6a\x0b\x0a\x06offset\x12\x010"[..],
        &b"\x6a\x12\x0a\x08location\x12\x06sparse\x6a\x14\x0a\x06offset\x12\x0a5000000000"[..],
    );
    replace_in(&path, near, far);
    fs::File::create(folder.path().join("sparse")).unwrap().set_len(5_000_004_000).unwrap();
    assert_eq!(initializer(&Model::load(&path).unwrap(), "w0").to_f32().unwrap(), [0.0; 1000]);
}

fn replace_in(path: &Path, old: &[u8], new: &[u8]) {
    let mut bytes = fs::read(path).unwrap();
    let start = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[start..start + old.len()].copy_from_slice(new);
    fs::write(path, bytes).unwrap();
}

#[test]
fn missing_cut_off_and_outside_data_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = with_external_data(folder.path());
    let (data, error) =
        (path.with_extension("onnx_data"), || Model::load(&path).unwrap_err().to_string());
    fs::write(&data, [0; 100]).unwrap();
    assert!(error().contains("model.onnx_data is cut off"), "{}", error());
    fs::remove_file(&data).unwrap();
    assert!(error().contains("cannot open") && error().contains("model.onnx_data"), "{}", error());

    #[cfg(unix)]
    {
        let elsewhere = tempfile::tempdir().unwrap();
        let target = with_external_data(elsewhere.path()).with_extension("onnx_data");
        std::os::unix::fs::symlink(target, &data).unwrap();
        assert!(error().contains("outside the model's folder"), "{}", error());
    }
    replace_in(&path, b"model.onnx_data", b"../el.onnx_data");
    assert!(error().contains("outside the model's folder"), "{}", error());
}

#[test]
fn a_git_lfs_pointer_for_the_graph_or_its_data_is_named_with_the_remedy() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 4000\n";
    for name in ["model.onnx", "model.onnx_data"] {
        let folder = tempfile::tempdir().unwrap();
        let path = with_external_data(folder.path());
        fs::write(folder.path().join(name), pointer).unwrap();
        let error = Model::load(&path).unwrap_err().to_string();
        assert!(error.contains(&format!("{name} is a Git LFS pointer")), "{error}");
        assert!(error.contains("`git lfs pull`"), "{error}");
    }
}

/// A Hub cache with one repository, whose graph and data are each its own blob or a shared one.
#[cfg(unix)]
fn hub_cache(shared: [bool; 2]) -> (tempfile::TempDir, std::path::PathBuf) {
    use std::os::unix::fs::symlink;
    let cache = tempfile::tempdir().unwrap();
    let (store, repository) = (cache.path().join("blobs"), cache.path().join("models--a--b"));
    let folder = repository.join("snapshots/0123/onnx");
    for made in [&folder, &repository.join("blobs"), &store.join("aa"), &store.join("bb")] {
        fs::create_dir_all(made).unwrap();
    }
    fs::write(store.join(".huggingface-shared-blobs"), "1\n").unwrap();
    let model = with_external_data(&folder);
    let files = [("model.onnx", "aa"), ("model.onnx_data", "bb")];
    for ((name, etag), is_shared) in files.into_iter().zip(shared) {
        let blob = repository.join("blobs").join(etag);
        fs::rename(folder.join(name), &blob).unwrap();
        symlink(format!("../../../blobs/{etag}"), folder.join(name)).unwrap();
        if is_shared {
            let entry = format!("{etag}/{}", etag.repeat(32));
            fs::rename(&blob, store.join(&entry)).unwrap();
            symlink(format!("../../blobs/{entry}"), &blob).unwrap();
        }
    }
    (cache, model)
}

#[cfg(unix)]
#[test]
fn data_is_read_from_a_hub_cache_whichever_of_its_blobs_are_shared() {
    let plain = tempfile::tempdir().unwrap();
    let expected = Model::load(with_external_data(plain.path())).unwrap().content_hash().unwrap();
    for shared in [[false, false], [false, true], [true, false], [true, true]] {
        let (_cache, model) = hub_cache(shared);
        assert_eq!(Model::load(model).unwrap().content_hash().unwrap(), expected, "{shared:?}");
    }
}

#[cfg(unix)]
#[test]
fn links_in_a_hub_cache_that_lead_anywhere_else_are_refused() {
    let entry = format!("blobs/bb/{}", "b".repeat(64));
    let (blob, data) =
        ("models--a--b/blobs/bb", "models--a--b/snapshots/0123/onnx/model.onnx_data");
    // What is moved, and where to. A link takes its place.
    for (moved, place) in [
        (&*entry, "token"),
        (&*entry, "blobs/bb/notes"),
        ("blobs/bb", "elsewhere"),
        ("blobs", "elsewhere"),
        (blob, "models--a--b/refs"),
        (data, "models--c--d/blobs/bb"),
    ] {
        let (cache, model) = hub_cache([true, moved != blob]);
        let (moved, place) = (cache.path().join(moved), cache.path().join(place));
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        fs::rename(moved.canonicalize().unwrap(), &place).unwrap();
        if moved.is_symlink() {
            fs::remove_file(&moved).unwrap();
        }
        std::os::unix::fs::symlink(&place, &moved).unwrap();
        let error = Model::load(model).unwrap_err().to_string();
        assert!(error.contains("outside the model's folder"), "{moved:?}: {error}");
    }

    let (cache, model) = hub_cache([true, true]);
    fs::remove_file(cache.path().join("blobs/.huggingface-shared-blobs")).unwrap();
    assert!(Model::load(model).unwrap_err().to_string().contains("outside the model's folder"));
}

#[test]
fn every_cut_of_a_file_loads_or_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) = (folder.path().join("cut.onnx"), fs::read(fixture()).unwrap());
    let loads = |length: &usize| {
        fs::write(&path, &whole[..*length]).unwrap();
        Model::load(&path).is_ok()
    };
    // Protobuf has no end mark, so only a cut between the trailing fields can pass.
    assert!((0..whole.len()).filter(loads).count() <= 3);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn tensors_of_any_size_come_back(contents in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..3000), 1..6)) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.onnx");
        let tensor = |bytes: &Vec<u8>| Tensor::from_bytes(DataType::U8, [bytes.len()], bytes.clone()).unwrap();
        let model = holding(&contents.iter().map(tensor).collect::<Vec<_>>());
        model.save(&path).unwrap();
        let loaded = Model::load(&path).unwrap();
        for (index, bytes) in contents.iter().enumerate() {
            prop_assert_eq!(&initializer(&loaded, &format!("w{index}")).to_vec::<u8>().unwrap(), bytes);
        }
    }

    #[test]
    fn any_wiring_comes_back_and_saves_to_the_same_bytes(
        nodes in prop::collection::vec((prop::collection::vec(any::<prop::sample::Index>(), 1..4), "\\PC{0,6}", any::<i64>()), 1..20),
    ) {
        let mut graph = Graph::new("test");
        let mut values = vec![graph.add_input("x", TensorType::any_shape(DataType::F32))];
        for (inputs, name, number) in &nodes {
            let inputs: Vec<_> = inputs.iter().map(|index| *index.get(&values)).collect();
            values.push(graph.op("Sum", name, inputs, [("number", Attribute::Int(*number))]));
        }
        graph.add_output(values[nodes.len()], "y", TensorType::any_shape(DataType::F32)).unwrap();
        let described = |graph: &Graph| {
            let names = |node: &Node| node.reads().chain(node.writes()).map(|id| graph.value(id).name().to_owned()).collect::<Vec<_>>();
            graph.nodes().map(|(_, node)| (node.name.clone(), names(node), node.int("number"))).collect::<BTreeSet<_>>()
        };
        let (folder, expected) = (tempfile::tempdir().unwrap(), described(&graph));
        let [first, second] = ["first.onnx", "second.onnx"].map(|name| folder.path().join(name));
        Model::new(graph).save(&first).unwrap();
        let loaded = Model::load(&first).unwrap();
        prop_assert_eq!(described(&loaded.graph), expected);
        loaded.save(&second).unwrap();
        prop_assert_eq!(fs::read(first).unwrap(), fs::read(second).unwrap());
    }
}
