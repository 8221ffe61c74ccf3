"""Opening image files and decoding their pixels at full bit depth."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from fsdet_ext.errors import FsdetError

MAX_PIXELS = 89_000_000

# Pillow's raster formats, common ones first so that the other plugins load only on demand. EPS, WMF and IPTC
# are absent because they can run an external program.
SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jfif", ".jpe", ".jif", ".mpo"),
    "PNG": (".png", ".apng"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif", ".avifs"),
    "JPEG2000": (".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    "BLP": (".blp",),
    "CUR": (".cur",),
    "DCX": (".dcx",),
    "DDS": (".dds",),
    "DIB": (".dib",),
    "FITS": (".fits", ".fit"),
    "FLI": (".fli", ".flc"),
    "ICNS": (".icns",),
    "ICO": (".ico",),
    "MSP": (".msp",),
    "PCX": (".pcx",),
    "PIXAR": (".pxr",),
    "PSD": (".psd",),
    "QOI": (".qoi",),
    "SGI": (".sgi", ".rgb", ".rgba", ".bw"),
    "SUN": (".ras",),
    "TGA": (".tga",),
    "XBM": (".xbm",),
    "XPM": (".xpm",),
}
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SINGLE_PAGE_FORMATS = ("JPEG", "BMP", "MPO", "PSD")  # any further frames are previews, depth maps or layers

Samples = NDArray[Any]  # (height, width) or (height, width, 3 or 4), in the file's units

_DECODE_ERRORS = OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, RuntimeError, struct.error
_TIFF_AUXILIARY_PAGE = 0b101  # NewSubfileType bits: reduced resolution, transparency mask
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = 5, 6, 7, 8


class _TiffHeader(TiffImagePlugin.TiffImageFile):
    """The tags and pages of a TIFF whose sample format Pillow does not decode, such as floating-point RGB."""

    def _setup(self) -> None:
        if not _has_wide_tiff_samples(self):
            raise SyntaxError("unsupported TIFF sample format")
        self._mode = "RGB"
        self._size = self.tag_v2[TiffImagePlugin.IMAGEWIDTH], self.tag_v2[TiffImagePlugin.IMAGELENGTH]


class ImageDecoder:
    """Decodes the current page of a Pillow image. `name` identifies it in error messages."""

    def __init__(self, image: Image.Image, name: str) -> None:
        self.image = image
        self.name = name

    def get_transpose(self) -> Image.Transpose | None:
        """Return the operation that makes the decoded pixels upright. The TIFF decoders apply theirs themselves."""
        return None if self.image.format == "TIFF" else _TRANSPOSE_BY_ORIENTATION.get(self._get_orientation())

    def get_upright_size(self) -> tuple[int, int]:
        width, height = self.image.size
        if isinstance(self.image, TiffImagePlugin.TiffImageFile):  # its `size` may or may not be rotated yet
            width = self.image.tag_v2[TiffImagePlugin.IMAGEWIDTH]
            height = self.image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        return (height, width) if self._get_orientation() in _AXIS_SWAPPING_ORIENTATIONS else (width, height)

    def list_pages(self) -> list[int]:
        """Return the Pillow frame indices of the pages. A page with a corrupt header is the last."""
        if self.image.format in SINGLE_PAGE_FORMATS:
            return [self.image.tell()]
        pages = [0]
        frame_index = 1
        try:
            if not isinstance(self.image, TiffImagePlugin.TiffImageFile):
                return list(range(getattr(self.image, "n_frames", 1)))
            while True:
                self.image.seek(frame_index)
                if not self.image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_AUXILIARY_PAGE:
                    pages.append(frame_index)
                frame_index += 1
        except EOFError:
            return pages
        except (*_DECODE_ERRORS, KeyError):
            return [*pages, frame_index]

    def decode_high_bit_depth(self) -> Samples | None:
        """Return the samples, or None if they have at most 8 bits."""
        if self.image.mode.startswith(("I", "F")):
            return np.asarray(self.image)
        if not self._may_truncate_samples():
            return None
        samples = self._decode_planar_tiff() if self._is_planar_tiff() else self._decode_with_opencv()
        if isinstance(self.image, TiffImagePlugin.TiffImageFile):
            channel_count = self.image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
            if np.atleast_3d(samples).shape[2] != channel_count or samples.dtype == np.uint8:
                raise ValueError(f"its {channel_count} channels are not gray, RGB or RGBA")
            if self.image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES) == (0,):  # not alpha: infrared, for example
                return samples[..., :3]
        return None if samples.dtype == np.uint8 else samples

    def check_pixel_count(self) -> None:
        if self.image.width * self.image.height > MAX_PIXELS:
            raise Image.DecompressionBombError

    def _decode_with_opencv(self) -> Samples:
        from fsdet_ext.compat.opencv import cv2

        page = self.image.tell()
        try:
            _, pages = cv2.imdecodemulti(self._file_content, cv2.IMREAD_UNCHANGED, range=(page, page + 1))
        except cv2.error as error:
            raise ValueError(error.err) from error
        if not pages or pages[0] is None:
            raise ValueError("its pixel data is corrupt or has an unsupported sample format")
        samples = pages[0]
        return samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]

    def _decode_planar_tiff(self) -> Samples:
        """OpenCV misreads separate color planes without an error. FFmpeg reads them, but only on the first page."""
        import av

        if self.image.tell() or self._get_orientation() != 1:
            raise ValueError("separate color planes are supported only on an unrotated first page")
        try:
            (frame,) = av.CodecContext.create("tiff", "r").decode(av.Packet(self._file_content.tobytes()))
            return frame.to_ndarray()
        except av.FFmpegError as error:
            raise ValueError(error.strerror) from error

    def _is_planar_tiff(self) -> bool:
        tags = getattr(self.image, "tag_v2", {})
        return tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2 and tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1) > 1

    def _get_orientation(self) -> int:
        return self.image.getexif().get(ExifTags.Base.Orientation, 1)

    def _may_truncate_samples(self) -> bool:
        """Pillow reduces color samples to 8 bits. Once it has loaded an image, the other bits are lost."""
        image = self.image
        if isinstance(image, _TiffHeader):
            return True
        if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.mode not in ("RGB", "RGBA"):
            return False
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            return _has_wide_tiff_samples(image)
        if image.format == "PNG":
            return ";16" in str(image.tile[0].args)
        return image.format == "JPEG2000" or (image.format == "PPM" and image.tile[0].codec_name != "raw")

    @cached_property
    def _file_content(self) -> NDArray[np.uint8]:
        assert isinstance(self.image, ImageFile.ImageFile) and self.image.fp
        self.image.fp.seek(0)
        return np.frombuffer(self.image.fp.read(), np.uint8)


@contextmanager
def open_image(source: Path | IO[bytes], name: str | None = None) -> Iterator[ImageDecoder]:
    """Open an image by its content. Decoding errors in the body become an FsdetError that names the source."""
    name = name or str(source)
    with report_decode_errors(name), ExitStack() as stack:
        file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
        decoder = ImageDecoder(stack.enter_context(_identify_image(file)), name)
        decoder.check_pixel_count()
        yield decoder


@contextmanager
def report_decode_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise FsdetError(
            f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Downscale it or split it into tiles."
        ) from None
    except _DECODE_ERRORS as error:
        raise FsdetError(f"{name} cannot be read as an image ({error}). Replace or remove it.") from error


def _identify_image(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=tuple(SUFFIXES_BY_FORMAT))
    except UnidentifiedImageError:
        file.seek(0)
        signature = file.read(8)
        file.seek(0)
    if signature.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return _TiffHeader(file)
    if signature.endswith(b"ftyp"):
        from pillow_heif import HeifImageFile  # not registered with Pillow, which would affect the caller

        return HeifImageFile(file)
    raise UnidentifiedImageError("its content is not in a supported format" if signature else "it is empty")


def _has_wide_tiff_samples(image: TiffImagePlugin.TiffImageFile) -> bool:
    return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
