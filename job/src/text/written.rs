//! The line or two that tell of an export, a statistics file, a bundle or the stage cache.

use std::fmt::{self, Display, Formatter};
use std::path::Path;

use super::table;
use crate::bundle::Bundled;
use crate::cache::CacheListing;
use crate::calibrate::Calibrated;
use crate::export::Exported;
use crate::units::{duration, one_line, size};

fn shown(path: &Path) -> String {
    one_line(&path.to_string_lossy())
}

impl Display for Exported {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let form = match self.prequantized {
            true => "the checkpoint's own integers; not compared, since there is no float model",
            false => "float32",
        };
        write!(out, "Wrote {}: {:.1} MB, {form}", shown(&self.output), self.bytes as f64 / 1e6)
    }
}

impl Display for Calibrated {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Self { output, sites, tokens, samples, .. } = self;
        write!(
            out,
            "Wrote {}: {sites} sites, over {tokens} tokens in {samples} samples.",
            shown(output)
        )
    }
}

impl Display for Bundled {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (Self { output, platform, bytes }, program) = (self, self.platform.program());
        writeln!(
            out,
            "Wrote {}: {} for {platform}. Copy it to the device, and in it run:",
            shown(output),
            size(*bytes)
        )?;
        write!(out, "  ./{program} doctor model\n  ./{program} generate model -p \"Hello\"")
    }
}

impl Display for CacheListing {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Some(folder) = &self.folder else { return out.write_str("The stage cache is off.") };
        let total = format!(
            "{} entries, {}, in {}",
            self.entries.len(),
            size(self.bytes),
            one_line(folder)
        );
        if self.cleared || self.entries.is_empty() {
            return write!(out, "{}{total}.", if self.cleared { "Removed " } else { "" });
        }
        let rows = self.entries.iter().map(|entry| {
            let idle = duration(entry.idle_seconds as f64);
            vec![entry.stage.clone(), size(entry.bytes), idle, entry.label.clone()]
        });
        let table = table::render(&["stage", "size", "unused for", "made from"], rows);
        write!(out, "{table}{total}. The limit is {}.", size(self.limit_bytes))
    }
}
