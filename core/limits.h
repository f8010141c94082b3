// What the service promises to handle. Past a limit, the answer is a refusal that names it.
#pragma once

#include <cstdint>

namespace ferry {

inline constexpr int64_t kKiB = int64_t{1} << 10;
inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

inline constexpr int kMaxDimensions = 16;
inline constexpr int64_t kMaxIntervals = int64_t{1} << 27;
inline constexpr int kMaxRanks = 65536;
inline constexpr int kMaxOpenTasks = 65536;
inline constexpr int kMaxTensors = 1 << 20;
inline constexpr int kMaxClients = 16384;
inline constexpr int kMaxRankSlots = 4096;               // Of a client.
inline constexpr int kMaxOpenCalls = 2 * kMaxOpenTasks;  // Of a client.
inline constexpr int kMaxWeightsCalls = 256;             // Of a client.
inline constexpr int kMaxFetches = 4096;                 // Of a client.
inline constexpr int kMaxStreams = 8;                    // Of a client.
inline constexpr int kMaxWaitingPlans = 1024;
inline constexpr int kMaxEvents = 4096;
inline constexpr int kMaxEventsOfAnOp = 64;
inline constexpr int kMaxNameBytes = 1024;
inline constexpr int kMaxMessageBytes = 64 * kMiB;
inline constexpr int64_t kMaxTransferBytes = 32 * kMiB;  // One Read or Write.
inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr int64_t kMaxReshapeFiles = int64_t{1} << 20;
inline constexpr int64_t kMaxPieces = int64_t{1} << 23;  // Of a layout.
inline constexpr int64_t kMaxCopies = int64_t{1} << 24;  // Of a transfer plan.

inline constexpr int kMaxKeptVersions = 1024;
inline constexpr int64_t kMaxMetadataBytes = 256 * kKiB;  // Of a version.
inline constexpr int kMaxFiles = 1024;                    // Of a version.
inline constexpr int64_t kMaxFileBytes = 256 * kMiB;      // Of a version's files together.
inline constexpr int kMaxTags = 4096;                     // Of a cluster.
inline constexpr int kMaxReaders = 16384;                 // Of a daemon.
inline constexpr int64_t kMinParcelBytes = 64;
inline constexpr int64_t kMaxParcelBytes = 4 * kMiB;

}  // namespace ferry
