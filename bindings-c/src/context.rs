//! `ucp_context_h`: the lanes of this machine, and the shape of the caller's requests.

use crate::abi::{ucp_context_attr_field::*, ucp_params_field::*};
use crate::abi::{ucs_memory_type::*, ucs_thread_mode::*, *};
use crate::argument::{answer, given, not_null, object, required};
use crate::boundary::{enter, report, status};
use crate::pool::{Orphans, Shape};
use crate::text::{Name, print};
use crate::{config, library, request};
use std::ffi::c_uint;
use std::sync::Arc;

/// The devices and regions that workers share.
pub struct Context {
    pub(crate) core: ucp::Context,
    pub(crate) shape: Shape,
    pub(crate) orphans: Arc<Orphans>,
    /// That of the header which the program was built with.
    pub(crate) minor_version: c_uint,
    name: Name,
}

/// Makes a context. Programs call `ucp_init`, which passes the version of their header.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_init_version(
    api_major_version: c_uint,
    api_minor_version: c_uint,
    params: *const ucp_params_t,
    config: *const ucp_config_t,
    context_p: *mut ucp_context_h,
) -> ucs_status_t {
    // SAFETY: the settings are null or live, `params` has the fields that it names, and the caller
    // offers the place.
    status(|| unsafe {
        let mut settings = match config.as_ref() {
            Some(config) => config.0.clone(),
            None => config::read("", None)?,
        };
        config::start_log(&settings);
        not_null!(params, context_p);
        if api_major_version != UCP_API_MAJOR || api_minor_version > UCP_API_MINOR {
            tracing::warn!(
                "the program was built for UCX {api_major_version}.{api_minor_version}, but rucx has the API of {UCP_API_MAJOR}.{UCP_API_MINOR}"
            );
        }
        required!(params.features, UCP_PARAM_FIELD_FEATURES);
        if let Some(id) = given!(params.node_local_id, UCP_PARAM_FIELD_NODE_LOCAL_ID) {
            settings.node_local_id = settings.node_local_id.or(id.try_into().ok());
        }
        let shape = Shape::new(
            given!(params.request_size, UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            given!(params.request_init, UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            given!(params.request_cleanup, UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        )?;
        let name = Name::new(given!(params.name, UCP_PARAM_FIELD_NAME));
        let builder = ucp::Context::builder().settings(settings);
        *context_p = Box::into_raw(Box::new(Context {
            core: builder.build().map_err(report)?,
            shape,
            orphans: Arc::default(),
            minor_version: api_minor_version,
            name,
        }));
        Ok(())
    })
}

/// Frees a context, after its workers have been destroyed and its regions unmapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_cleanup(context: ucp_context_h) {
    enter(|| {
        // SAFETY: it came from `ucp_init_version`, and the caller gives it up.
        let context = (!context.is_null()).then(|| unsafe { Box::from_raw(context) });
        if let Some(Ok(status)) = context.map(|it| it.core.registration_cache()) {
            tracing::info!("the registration cache ends {status}");
        }
        Ok(())
    })
}

/// Reports facts about a context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_query(
    context: ucp_context_h,
    attr: *mut ucp_context_attr_t,
) -> ucs_status_t {
    // SAFETY: the context is live, and `attr` has the fields that it names.
    status(|| unsafe {
        not_null!(attr);
        let context = object(context)?;
        answer! {
            attr.request_size, UCP_ATTR_FIELD_REQUEST_SIZE, request::PREFIX;
            attr.thread_mode, UCP_ATTR_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI;
            attr.memory_types, UCP_ATTR_FIELD_MEMORY_TYPES, 1 << UCS_MEMORY_TYPE_HOST as u32;
            attr.name, UCP_ATTR_FIELD_NAME, context.name.to_field();
            attr.device_counter_size, UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, 0;
        }
        Ok(())
    })
}

/// A lane's name as programs written for UCX know it.
pub(crate) fn transport_name(lane: &str) -> &str {
    if lane == "dc" { "dc_mlx5" } else { lane }
}

fn describe(context: &Context) -> String {
    let version = library::VERSION.trim_end_matches('\0');
    let name = &context.name;
    let mut text = format!("#\n# context {name} of rucx, version {version}\n#\n");
    let mut count = 0;
    for (index, lane) in context.core.lanes().iter().enumerate() {
        let name = transport_name(lane.name);
        for device in lane.devices.iter().map(|device| &device.name) {
            // Open MPI parses this form to decide whether to use the library.
            text +=
                &format!("# resource {count} : md {index} dev {count} flags -- {name}/{device}\n");
            count += 1;
        }
        if let Some(why) = &lane.unavailable {
            text += &format!("# without {name}: {why}\n");
        }
    }
    text += &match context.core.registration_cache() {
        Ok(status) => format!("# registration cache {status}\n"),
        Err(why) => format!("# without a registration cache: {why}\n"),
    };
    text + "#\n"
}

/// Lists a context's lanes and devices, and says why any lane is missing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_context_print_info(context: ucp_context_h, stream: *mut libc::FILE) {
    // SAFETY: the context is live and the stream is open.
    enter(|| unsafe {
        print(stream, &describe(object(context)?));
        Ok(())
    })
}
