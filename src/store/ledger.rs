//! What each priced reply cost. Unlike the trials, it also covers searches, judges and earlier settings.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::SPENDING;
use super::lines::{self, Appender};

#[derive(Serialize, Deserialize)]
struct Payment {
    at: String,
    model: String,
    cost: f64,
}

/// The default one is kept in memory only.
#[derive(Default)]
pub struct Ledger {
    pub total: f64,
    path: Option<PathBuf>,
    /// Opened by the first payment, so that a run with no prices has no such file.
    file: Option<Appender>,
}

impl Ledger {
    pub fn read(folder: &Path) -> Result<Self> {
        let (path, mut total) = (folder.join(SPENDING), 0.0);
        if path.exists() {
            lines::read(&path, |payment: Payment| total += payment.cost)?;
        }
        Ok(Self { total, path: Some(path), file: None })
    }

    pub fn record(&mut self, model: &str, cost: f64) -> Result<()> {
        self.total += cost;
        if let (Some(path), None) = (&self.path, &self.file) {
            self.file.insert(Appender::open(path)?).mend(&lines::read(path, |_: Payment| {})?)?;
        }
        let payment = Payment { at: jiff::Timestamp::now().to_string(), model: model.to_owned(), cost };
        self.file.iter_mut().try_for_each(|file| file.append(&payment))
    }
}
