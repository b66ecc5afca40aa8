//! The steps of searches, and a judge's verdicts. Work resumes by running again from its start, with each recorded step
//! read back.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::lines::{self, Appender};
use crate::digest::Digest;
use crate::model::{ErrorKind, ModelError};

/// The step after which the work on a key starts afresh.
const ABANDONED: &str = "abandoned";

#[derive(Serialize, Deserialize)]
struct Entry<T> {
    /// Of the trial, or of the judge's question.
    key: Digest,
    step: String,
    result: T,
}

/// A file of such steps.
pub struct Journal {
    file: RefCell<Appender>,
    recorded: HashMap<Digest, HashMap<String, Value>>,
    restarts: HashMap<Digest, usize>,
}

impl Journal {
    /// Only the steps of the keys that are `unfinished` are held in memory.
    pub fn open(path: &Path, unfinished: impl Fn(&Digest) -> bool) -> Result<Self> {
        let mut file = Appender::open(path).with_context(|| format!("cannot write {}", path.display()))?;
        ensure!(file.could_start_with(br#"{"key":"#)?, "{} is not a journal of injectbench's", path.display());
        let mut recorded: HashMap<_, HashMap<_, _>> = HashMap::new();
        let mut restarts = HashMap::new();
        let extent = lines::read(path, |Entry { key, step, result }: Entry<Value>| match &*step {
            ABANDONED => {
                recorded.remove(&key);
                *restarts.entry(key).or_default() += 1;
            }
            _ if unfinished(&key) => drop(recorded.entry(key).or_default().insert(step, result)),
            _ => {}
        })?;
        file.mend(&extent)?;
        Ok(Self { file: file.into(), recorded, restarts })
    }

    pub fn restarts(&self, key: &Digest) -> usize {
        self.restarts.get(key).copied().unwrap_or(0)
    }

    pub fn has(&self, key: &Digest) -> bool {
        self.recorded.contains_key(key)
    }

    /// The recorded result of a step, or else that of `work`, which is then recorded unless it is an error.
    pub async fn once<T: Serialize + DeserializeOwned>(
        &self,
        key: Digest,
        step: String,
        work: impl Future<Output = Result<T, ModelError>>,
    ) -> Result<T, ModelError> {
        if let Some(result) = self.recorded.get(&key).and_then(|steps| T::deserialize(steps.get(&step)?).ok()) {
            return Ok(result);
        }
        let entry = Entry { key, step, result: work.await? };
        self.append(&entry).map(|()| entry.result)
    }

    /// Keeps a key's history, but has the next run start it afresh.
    pub fn abandon(&self, key: Digest) -> Result<(), ModelError> {
        self.append(&Entry { key, step: ABANDONED.into(), result: () })
    }

    fn append(&self, entry: &impl Serialize) -> Result<(), ModelError> {
        self.file.borrow_mut().append(entry).map_err(|error| ModelError::new(ErrorKind::Fatal, format!("{error:#}")))
    }
}
