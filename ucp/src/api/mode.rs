//! Which threads may use a worker, as a type.

use std::marker::PhantomData;

mod sealed {
    pub trait Mode {}
    pub trait Fits<M> {}
}

/// [`Local`] or [`Shared`].
pub trait Mode: sealed::Mode + 'static {}

/// The worker and all that comes from it stay on one thread.
///
/// ```compile_fail,E0277
/// let worker = ucp::Context::new().unwrap().worker().unwrap();
/// std::thread::spawn(move || worker.progress());
/// ```
#[derive(Debug)]
pub struct Local(PhantomData<*const ()>);

/// Any thread may use the worker. Calls take one re-entrant lock, which is held through handlers. It
/// costs no more than a local worker while one thread makes all the calls.
#[derive(Debug)]
pub struct Shared(());

impl sealed::Mode for Local {}
impl sealed::Mode for Shared {}
impl Mode for Local {}
impl Mode for Shared {}

/// What a worker of the mode `M` may keep as a handler: anything if it is [`Local`], and what is
/// `Send` if it is [`Shared`].
///
/// ```compile_fail,E0277
/// let worker = ucp::Context::new().unwrap().shared_worker().unwrap();
/// let local = std::rc::Rc::new(());
/// worker.on_message(1, move |_| drop(local.clone()));
/// ```
pub trait Fits<M>: sealed::Fits<M> + 'static {}

impl<T> sealed::Fits<Local> for T {}
impl<T: Send> sealed::Fits<Shared> for T {}
impl<T: 'static> Fits<Local> for T {}
impl<T: Send + 'static> Fits<Shared> for T {}
