//! The tests of a single lane, on the `uct` trait. A lane neither fragments nor chooses, so a test
//! that its [`Caps`] do not cover is refused with what the lane can do instead.

mod device;
mod direct;
mod frames;
mod port;

use crate::input::{Form, Operation, Spec};
use crate::measure::{Bench, OneSided, Peer};
use port::Port;
use std::sync::Arc;
use ucs::{Result, Settings, error};
use uct::{Caps, Driver, Features, Header, Identity, Limits};

/// Says why this machine's lane cannot run `spec`, if it cannot.
pub fn check(spec: &Spec, alone: bool) -> Result<()> {
    let driver = driver(spec)?;
    if driver.name() == "self" && !alone {
        return Err(error!(
            InvalidInput,
            "the self lane stays within one process; test it with -l"
        ));
    }
    let lane = driver.open(&Identity::generate()?)?;
    form(spec, driver.name(), lane.caps()).map(drop)
}

/// Opens the lane and connects it to the peer's.
pub fn open(spec: &Spec, peer: Peer<'_>) -> Result<Box<dyn Bench>> {
    let driver = driver(spec)?;
    let port = Port::connect(&*driver, spec, peer)?;
    Ok(if spec.test.operation == Operation::ActiveMessage {
        Box::new(frames::Frames::new(port, spec)?)
    } else if port.lane.caps().features.contains(Features::SHARED_MEMORY) {
        OneSided::boxed(direct::Direct::new(port, spec)?, spec)
    } else {
        let lacks = || error!(Unsupported, "the {} lane registers no memory", port.name);
        let domain = driver.domain().ok_or_else(lacks)?;
        OneSided::boxed(device::Device::new(port, &*domain, spec, peer)?, spec)
    })
}

/// The lane that `-x` names, on the device that `-d` names.
fn driver(spec: &Spec) -> Result<Arc<dyn Driver>> {
    let name = spec.lane.as_deref().unwrap_or_default();
    let hint = "rucx_info -d lists those that it has";
    let unknown = || error!(Unsupported, "-x {name:?}: rucx has no such lane; {hint}");
    let mut settings = Settings::from_env()?;
    settings.set("TLS", name).map_err(|_| unknown())?;
    if !settings.lanes.is_explicit() || settings.lanes.items().len() != 1 {
        return Err(unknown());
    }
    if let Some(device) = spec.device.as_ref().filter(|&it| it != "memory") {
        settings.set("NET_DEVICES", device)?;
    }
    let probe = uct::probe(&settings).into_iter().find(|probe| probe.wanted);
    let driver = probe.ok_or_else(unknown)?.driver;
    let driver = driver.map_err(|why| error!(Unsupported, "-x {name}: {why}"))?;
    let devices: Vec<_> = driver.devices().into_iter().map(|d| d.name).collect();
    // Lanes on the network have applied the name already; the others have one device.
    match &spec.device {
        Some(device) if devices == ["memory"] && device != "memory" => Err(error!(
            InvalidInput,
            "-d {device:?}: the only device of the {} lane is memory",
            driver.name()
        )),
        _ => Ok(driver),
    }
}

/// The form that `-D` names, or else the first that holds the message.
fn form(spec: &Spec, lane: &str, caps: &Caps) -> Result<Form> {
    let operation = spec.test.operation;
    let (limits, size) = match operation {
        Operation::ActiveMessage => frame_limits(spec, caps)?,
        _ if caps.features.contains(Features::SHARED_MEMORY) => {
            return Ok(spec.form.unwrap_or(Form::Short));
        }
        Operation::Put => (caps.put, spec.size),
        Operation::Get => (caps.get, spec.size),
        _ => return device::check_atomic(spec, lane, caps).map(|()| Form::Short),
    };
    let limits = [limits.short, limits.bcopy, limits.zcopy];
    let mut offers = Vec::new();
    for (form, limit) in Form::ALL.into_iter().zip(limits).filter(|it| it.1 > 0) {
        if size <= limit && spec.form.is_none_or(|named| named == form) {
            return Ok(form);
        }
        let limit = limit.saturating_add(spec.size - size);
        offers.push(format!("{} up to {limit}", form.name()));
    }
    let (name, size, offers) = (spec.test.name, spec.size, offers.join(", "));
    let form = spec.form.map_or("single", Form::name);
    let why = match offers.is_empty() {
        true => format!(
            "carries only active messages, so it has no {name}; the ucp tests run puts, gets and atomics over it"
        ),
        false => format!("has no {form} {name} of {size} bytes; it has {offers}"),
    };
    Err(error!(Unsupported, "the {lane} lane {why}"))
}

/// The limits on a frame's body behind the header of `-H`, and the size of that body.
fn frame_limits(spec: &Spec, caps: &Caps) -> Result<(Limits, usize)> {
    let (header, size) = (spec.header, spec.size);
    if header % 8 != 0 || header > 8 * Header::MAX_WORDS || header > size {
        return Err(error!(
            InvalidInput,
            "-H {header}: a lane's header is 0, 8, 16, 24 or 32 bytes, and part of -s {size}"
        ));
    }
    if size == header && spec.form == Some(Form::Zcopy) && caps.send.zcopy > 0 {
        return Err(error!(
            Unsupported,
            "a zcopy frame needs bytes after its header; raise -s {size} or lower -H"
        ));
    }
    let mut limits = caps.send;
    limits.short = limits.short.saturating_sub(header.saturating_sub(8));
    Ok((limits, size - header))
}
