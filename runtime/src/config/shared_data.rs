//! One copy of the data for all the ranks of a process.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use primus_rt_data::{Data, DataOptions};

use crate::Result;

/// A cache of the data that was last opened for a config or its clones. It lasts for as long as a rank holds that data.
#[derive(Clone, Debug, Default)]
pub(crate) struct SharedData(Arc<Mutex<Option<Opened>>>);

#[derive(Debug)]
struct Opened {
    options: DataOptions,
    data: Weak<Data>,
}

impl SharedData {
    pub fn open(&self, options: DataOptions) -> Result<Arc<Data>> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(data) = last.as_ref().filter(|last| last.options == options).and_then(|last| last.data.upgrade()) {
            return Ok(data);
        }
        let data = Arc::new(Data::open(&options)?);
        *last = Some(Opened { options, data: Arc::downgrade(&data) });
        Ok(data)
    }
}
