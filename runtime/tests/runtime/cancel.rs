use ortq_graph::Model;
use ortq_runtime::{CancelToken, Decoder, Error, Keep, Result, Session, prompt_feeds};
use ortq_testing::TinyModel;

use crate::support::{exported, options, runtime};

fn is_cancelled<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Cancelled))
}

#[test]
fn a_set_token_stops_the_work_of_its_handle_and_of_no_other() {
    let folder = exported(TinyModel::default());
    let path = folder.path().join("onnx/model.onnx");
    let feeds = prompt_feeds(&Model::load(&path).unwrap().graph, &[5, 6], None).unwrap();
    let (plain, token) = (runtime(), CancelToken::new());
    let handle = plain.with_cancel(token.clone());
    let mut session = Session::open(&handle, &path, &options()).unwrap();
    let mut decoder = Decoder::open(&handle, &path, &options()).unwrap();
    let mut bystander = Decoder::open(&plain, &path, &options()).unwrap();
    let mut cache = decoder.cache(8);
    session.run(&feeds).unwrap();
    decoder.feed(&mut cache, &[5, 6], Keep::Last).unwrap();

    token.cancel();
    assert!(is_cancelled(handle.check_cancelled()));
    assert!(is_cancelled(handle.with_cancel(CancelToken::new()).check_cancelled()));
    assert!(is_cancelled(session.run(&feeds)));
    assert!(is_cancelled(decoder.logits(&[5], Keep::Last)));
    assert!(is_cancelled(decoder.feed(&mut cache, &[7], Keep::Last)));
    assert_eq!(cache.tokens(), [5, 6]);
    assert!(is_cancelled(Session::open(&handle, &path, &options())));
    assert!(is_cancelled(Decoder::open(&handle, &path, &options())));
    bystander.logits(&[5], Keep::Last).unwrap();
    runtime().check_cancelled().unwrap();
}
