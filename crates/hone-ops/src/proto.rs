//! The messages of KServe's and Triton's protocols, which serve their HTTP forms too.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};

pub use self::generated::*;

#[allow(clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/inference.rs"));
}

static DESCRIPTORS: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/descriptors"))[..]).expect("the build wrote it")
});

pub(crate) fn descriptor<M>() -> MessageDescriptor {
    let name = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
    DESCRIPTORS.get_message_by_name(&format!("inference.{name}")).expect("it is a message of this module")
}

/// As Triton writes it: with the fields' own names, their defaults, and integers as numbers.
pub fn to_json<M: prost::Message>(message: &M) -> serde_json::Value {
    let dynamic = DynamicMessage::decode(descriptor::<M>(), &message.encode_to_vec()[..]).expect("it is its own type");
    let options =
        SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false).stringify_64_bit_integers(false);
    dynamic.serialize_with_options(serde_json::value::Serializer, &options).expect("plain data")
}
