//! Writes every tiny encoder's checkpoint under a folder, for `scripts/encoder_fixtures.py`.

use std::path::Path;

use ortq_testing::TinyEncoder;

fn main() -> Result<(), &'static str> {
    let folder = std::env::args().nth(1).ok_or("usage: write_encoders FOLDER")?;
    TinyEncoder::all().iter().for_each(|model| model.write(Path::new(&folder).join(model.name())));
    Ok(())
}
