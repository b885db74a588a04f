//! The state that passes from one step of the pipeline to the next.

use super::left_out::LeftOut;
use crate::float_model::FloatModel;
use crate::notes::Notes;
use crate::recipe::Recipe;
use crate::site::Site;
use crate::summary::Excluded;

/// A float model with its transforms in place, and its sites rounded but not yet written.
#[derive(Clone)]
pub(crate) struct Fitted<'a> {
    pub float_model: FloatModel<'a>,
    pub sites: Vec<Site>,
    pub excluded: Vec<Excluded>,
    pub left_out: Vec<LeftOut>,
    pub notes: Notes,
    pub recipe: Recipe,
    pub is_rotated: bool,
}
