"""S3 keeps the parts of an upload that never ended, out of every listing, and charges for them."""

from batchwell.storage.places import Place


def abort(place: Place) -> None:
    """Drop the unfinished uploads of this one file. MinIO cannot list those of a folder."""
    if "s3" not in place.fs.protocol:
        return
    with place.reaching("abort the upload of"):
        bucket, key, _ = place.fs.split_path(place.path)
        found = place.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
        for upload in found.get("Uploads", []):
            if upload["Key"] == key:
                place.fs.abort_mpu(bucket, key, upload["UploadId"])
