//! Which version of the user's own project a run was made with.

use std::process::Command;

/// The commit of the git repository that the command runs in, with `-dirty` if tracked files have changed.
pub fn current() -> Option<String> {
    let arguments = ["describe", "--always", "--dirty", "--abbrev=10", "--exclude=*"];
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
