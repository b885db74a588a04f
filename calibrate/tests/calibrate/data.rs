//! Data files to token samples. The tokenizer has a token a byte, so samples decode to their text.

mod chats;
mod sampling;
mod sources;

use std::fs;
use std::path::PathBuf;

use ortq_calibrate::{CalibrationSettings, DataError, Drawn, GateText, Source, draw};
use ortq_runtime::Tokenizer;
use ortq_testing::TinyModel;
use tempfile::TempDir;

const GATE: GateText = GateText { data: &[], tokens: 4096, long_window: 1024 };

struct Desk {
    folder: TempDir,
    tokenizer: Tokenizer,
}

impl Desk {
    fn new() -> Self {
        Self::with_template(None)
    }

    /// With no template, the model has none.
    fn with_template(template: Option<&str>) -> Self {
        let folder = TempDir::new().unwrap();
        let model = folder.path().join("model");
        TinyModel { chat_template: false, layers: 1, ..TinyModel::default() }.write(&model);
        if let Some(template) = template {
            fs::write(model.join("chat_template.jinja"), template).unwrap();
        }
        Self { tokenizer: Tokenizer::open(model).unwrap(), folder }
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn draw(&self, settings: &CalibrationSettings) -> Result<Drawn, DataError> {
        draw(settings, GATE, &self.tokenizer)
    }

    fn texts(&self, windows: &[Vec<u32>]) -> Vec<String> {
        windows.iter().map(|window| self.tokenizer.decode(window).unwrap()).collect()
    }

    /// The text of every sample of a small file, sorted.
    fn read(&self, name: &str, content: impl AsRef<[u8]>) -> Vec<String> {
        self.read_with(&settings(self.file(name, content)))
    }

    fn read_with(&self, settings: &CalibrationSettings) -> Vec<String> {
        let drawn = self.draw(settings).unwrap_or_else(|error| panic!("{error}"));
        let mut texts = self.texts(&drawn.samples);
        texts.sort();
        texts
    }
}

fn settings(path: impl Into<PathBuf>) -> CalibrationSettings {
    CalibrationSettings {
        data: vec![Source::path(path)],
        samples: 48,
        top_up: false,
        ..CalibrationSettings::default()
    }
}
