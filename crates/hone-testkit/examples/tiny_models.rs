//! Writes every tiny model into the given folder, for the Python tools and tests.

use hone_testkit::{TINY_MODELS, TinyModel};

fn main() {
    let folder = std::path::PathBuf::from(std::env::args_os().nth(1).expect("usage: tiny_models FOLDER"));
    for name in TINY_MODELS {
        TinyModel::named(name).write(&folder, name);
    }
}
