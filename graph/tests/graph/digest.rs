use ortq_graph::digest;

/// The messages and digests are the examples of FIPS 180.
#[test]
fn bytes_and_files_give_the_digests_in_the_standard() {
    let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(digest::of_bytes("abc"), abc);

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "a".repeat(1_000_000)).unwrap();
    let million = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0";
    assert_eq!(digest::of_file(&file).unwrap(), million);
}
