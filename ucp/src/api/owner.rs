//! Regions of memory that the application owns: any holder of stable bytes, and files.

use crate::{Context, Error, Pod, Region, RegionOptions, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{OFlags, fcntl_getfl};
use std::fs::File;
use std::marker::PhantomData;
use std::ptr::{from_mut, from_ref, slice_from_raw_parts_mut};

/// A [`Region`] whose bytes belong to an `O`. If it is dropped, the last clone of the region drops that.
///
/// The owner is out of reach until it has been given back:
///
/// ```compile_fail,E0382
/// let weights = vec![0f32; 8];
/// let region = ucp::Context::new().unwrap().register_owner(weights, Default::default());
/// println!("{}", weights[0]);
/// ```
#[derive(derive_more::Debug)]
#[debug("{_0:?}")]
pub struct Registered<O>(Region, PhantomData<fn(O) -> O>);

impl<O> std::ops::Deref for Registered<O> {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.0
    }
}

impl<O: 'static> Registered<O> {
    /// Unmaps the region and gives the owner back. While a clone, a part or a request holds the
    /// region, this comes back instead, which costs one atomic operation.
    pub fn into_owner(self) -> Result<O, Self> {
        let owner = self.0.into_owner().map_err(|it| Self(it, PhantomData))?;
        Ok(owner.expect("the region was made of an owner of this type"))
    }
}

impl Context {
    /// Makes a region of the elements that `owner` holds: a vector or boxed slice, a `BytesMut`, a
    /// writable mapping. Nothing is copied. Peers reach it as they do [`Context::register`]'s bytes.
    /// After an error the owner has been dropped.
    ///
    /// ```
    /// let weights: Box<[f32]> = vec![0.0; 1024].into();
    /// let region = ucp::Context::new()?.register_owner(weights, Default::default())?;
    /// region.write(4, &1.5f32.to_ne_bytes())?;
    /// assert_eq!(region.into_owner().unwrap()[..2], [0.0, 1.5]);
    /// # Ok::<(), ucp::Error>(())
    /// ```
    ///
    /// Peers may write any bits, so the elements must be [`Pod`]:
    ///
    /// ```compile_fail,E0277
    /// ucp::Context::new().unwrap().register_owner(vec![true; 8], Default::default());
    /// ```
    ///
    /// A region may outlive any borrow:
    ///
    /// ```compile_fail,E0597
    /// let mut bytes = [0u8; 8];
    /// ucp::Context::new().unwrap().register_owner(&mut bytes[..], Default::default());
    /// ```
    pub fn register_owner<T: Pod, O: AsMut<[T]> + Send + 'static>(
        &self,
        owner: O,
        options: RegionOptions,
    ) -> Result<Registered<O>> {
        let lend = |owner: &mut O| from_mut(cast_slice_mut(owner.as_mut()));
        // SAFETY: the elements are borrowed exclusively, and take any bits.
        let region = unsafe { self.0.registrar.own(owner, (options, true), lend) };
        Ok(Registered(region?, PhantomData))
    }

    /// As [`Context::register_owner`], for elements that must not change: a `Bytes`, an `Arc<[T]>`, a
    /// read-only mapping. Peers may only get, and whatever would write here fails.
    pub fn register_read_only<T: Pod, O: AsRef<[T]> + Send + 'static>(
        &self,
        owner: O,
    ) -> Result<Registered<O>> {
        let lend = |owner: &mut O| from_ref(cast_slice(owner.as_ref())).cast_mut();
        // SAFETY: the elements are borrowed, and the region is not writable.
        let region = unsafe { (self.0.registrar).own(owner, (Default::default(), false), lend) };
        Ok(Registered(region?, PhantomData))
    }

    /// Maps all of a file as a region, which is read-only unless the file is open for writing too.
    /// Writes reach the file, and [`File::sync_data`] the disk. Dropping the region unmaps it.
    ///
    /// Others may change the file meanwhile. As with any mapping, the process gets `SIGBUS` if it
    /// touches a page that has been cut off, or for which the disk has no room.
    pub fn map_file(&self, file: &File, options: RegionOptions) -> Result<Region> {
        let writable = fcntl_getfl(file).is_ok_and(|it| it & OFlags::RWMODE != OFlags::RDONLY);
        let mapping = match writable {
            true => MmapOptions::new().map_raw(file),
            false => MmapOptions::new().map_raw_read_only(file),
        };
        let mapping = mapping.map_err(|cause| Error::os("map the file", cause))?;
        let lend = |it: &mut MmapRaw| slice_from_raw_parts_mut(it.as_mut_ptr(), it.len());
        // SAFETY: the pages stay mapped with those rights, and no reference to them exists.
        unsafe { self.0.registrar.own(mapping, (options, writable), lend) }
    }
}
