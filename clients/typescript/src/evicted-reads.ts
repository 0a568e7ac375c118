import { hash } from "node:crypto";

const BIT_COUNT = 2 ** 25; // 4 MiB. After half a million evictions, about 1 lookup in 6,000 is a false positive.
const HASH_COUNT = 4;

/** A Bloom filter of the reads that `PendingReads` has evicted. */
export class EvictedReads {
  #bits: Buffer | undefined;
  #oldestReadAt = Infinity;

  addRead(fingerprints: readonly string[], readAt: number): void {
    this.#bits ??= Buffer.alloc(BIT_COUNT / 8);
    this.#oldestReadAt = Math.min(this.#oldestReadAt, readAt);
    for (const { byteIndex, mask } of fingerprints.flatMap(locateBits)) {
      this.#bits[byteIndex] = this.#bits.readUInt8(byteIndex) | mask;
    }
  }

  /** If an evicted read has one of `fingerprints`, returns a lower bound on its time. */
  findReadTime(fingerprints: readonly string[]): number | undefined {
    const bits = this.#bits;
    if (!bits) return undefined;
    const isEvicted = (fingerprint: string) =>
      locateBits(fingerprint).every(({ byteIndex, mask }) => bits.readUInt8(byteIndex) & mask);
    return fingerprints.some(isEvicted) ? this.#oldestReadAt : undefined;
  }
}

function locateBits(fingerprint: string): { byteIndex: number; mask: number }[] {
  const digest = hash("sha256", fingerprint, "buffer");
  return Array.from({ length: HASH_COUNT }, (_, hashIndex) => {
    const bitIndex = digest.readUInt32LE(4 * hashIndex) % BIT_COUNT;
    return { byteIndex: bitIndex >>> 3, mask: 1 << (bitIndex % 8) };
  });
}
