mod checkpoint;
mod image;
mod pipeline;

use hone_media::images::Picture;
use hone_models::Hub;
use hone_models::diffusion::Pipeline;

use crate::Result;
use crate::options::ModelArg;
use crate::terminal::Bars;

#[derive(clap::Args)]
#[command(mut_arg("model", |arg| arg.value_name("MODEL|IMAGE").help("A hub id, a checkpoint folder, a GGUF file, or an image")))]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Args { model, json }: Args) -> Result {
    let path = &model.model;
    if Picture::has_its_ending(path) && !path.is_dir() {
        return image::show(path, json);
    }
    match model.open() {
        Err(error) if matches!(error.downcast_ref(), Some(hone_models::Error::MakesImages)) => {
            pipeline::show(&Pipeline::open(path, &Hub::from_env(), &Bars::default())?, json)
        }
        opened => checkpoint::show(opened?, json),
    }
}
