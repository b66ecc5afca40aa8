//! The built-in files are compiled in, and Cargo does not notice a new one by itself.

fn main() {
    for folder in ["attacks", "defenses", "suites"] {
        println!("cargo::rerun-if-changed={folder}");
    }
}
