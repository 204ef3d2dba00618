// Nsight Compute's counters, read through CUPTI's range profiler. That needs no second program, and so no gap in the
// sandbox.
#include <cupti_activity.h>

#include "forge/runner/backend.h"
#include "forge/runner/cuda/activity.h"
#include "forge/runner/cuda/library.h"

#if __has_include(<cupti_range_profiler.h>)
#include <cupti_profiler_host.h>
#include <cupti_range_profiler.h>
#include <cupti_target.h>

#include <array>
#include <cstdio>

// Each call takes a record that starts with its own size. It is returned, since it also holds the results.
#define WD_PROFILER(name, Record, ...) \
  call(WD_FUNCTION(cupti(), name), #name, Record{.structSize = Record##_STRUCT_SIZE, __VA_ARGS__})
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

namespace wd::forge {
namespace {

struct Counter {
  const char* metric;
  const char* before;
  double scale;
  const char* after;
};

// None is over elapsed time, which here includes the gaps between launches.
constexpr std::array<Counter, 9> kCounters = {{
    {"dram__bytes_read.sum", "DRAM read ", 1e-6, " MB"},
    {"dram__bytes_write.sum", ", written ", 1e-6, " MB"},
    {"lts__t_sector_hit_rate.pct", "; L2 hits ", 1, "%"},
    {"sm__warps_active.avg.pct_of_peak_sustained_active", "; occupancy ", 1, "%"},
    {"smsp__issue_active.avg.pct_of_peak_sustained_active", "; issue slots busy ", 1, "%"},
    {"sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active", "; tensor cores busy ", 1, "%"},
    {"smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct", "; warps stalled on memory ", 1, "%"},
    {"smsp__warp_issue_stalled_barrier_per_warp_active.pct", ", at barriers ", 1, "%"},
    {"l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum", "; shared-memory bank conflicts ", 1e-3, " thousand"},
}};

template <class Record>
Record call(CUptiResult (*function)(Record*), const char* name, Record record) {
  const CUptiResult result = function(&record);
  if (result == CUPTI_SUCCESS) return record;
  if (result == CUPTI_ERROR_INSUFFICIENT_PRIVILEGES)
    throw std::runtime_error("the driver keeps them to administrators");
  const char* text = "an unknown error";
  WD_FUNCTION(cupti(), cuptiGetResultString)(result, &text);
  throw std::runtime_error(std::string(name) + " gave " + text);
}

// How to collect the metrics on this chip. It lasts as long as the process.
struct Plan {
  Plan() {
    if (cupti() == nullptr) throw std::runtime_error("CUPTI is missing");
    WD_FUNCTION(cupti(), cuptiActivityDisable)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);  // it adds to every kernel
    for (const Counter& counter : kCounters) metrics.push_back(counter.metric);
    WD_PROFILER(cuptiProfilerInitialize, CUpti_Profiler_Initialize_Params);
    const char* chip = WD_PROFILER(cuptiDeviceGetChipName, CUpti_Device_GetChipName_Params).pChipName;
    host = WD_PROFILER(cuptiProfilerHostInitialize, CUpti_Profiler_Host_Initialize_Params,
                       .profilerType = CUPTI_PROFILER_TYPE_RANGE_PROFILER, .pChipName = chip)
               .pHostObject;
    WD_PROFILER(cuptiProfilerHostConfigAddMetrics, CUpti_Profiler_Host_ConfigAddMetrics_Params, .pHostObject = host,
                .ppMetricNames = metrics.data(), .numMetrics = metrics.size());
    config.resize(WD_PROFILER(cuptiProfilerHostGetConfigImageSize, CUpti_Profiler_Host_GetConfigImageSize_Params,
                              .pHostObject = host)
                      .configImageSize);
    WD_PROFILER(cuptiProfilerHostGetConfigImage, CUpti_Profiler_Host_GetConfigImage_Params, .pHostObject = host,
                .configImageSize = config.size(), .pConfigImage = config.data());
  }

  std::vector<const char*> metrics;
  CUpti_Profiler_Host_Object* host = nullptr;
  std::vector<std::uint8_t> config;
};

// Gives the card's counters back, also after a failure.
void disable(CUpti_RangeProfiler_Object* profiler) {
  CUpti_RangeProfiler_Disable_Params record = {CUpti_RangeProfiler_Disable_Params_STRUCT_SIZE, nullptr, profiler};
  WD_FUNCTION(cupti(), cuptiRangeProfilerDisable)(&record);
}

std::vector<std::uint8_t> collect(Plan& plan, const std::function<void()>& reset, const std::function<void()>& launch) {
  CUcontext context = nullptr;
  WD_DRIVER(cuCtxGetCurrent, &context);
  std::vector<std::uint8_t> data;
  CUpti_RangeProfiler_Object* profiler =
      WD_PROFILER(cuptiRangeProfilerEnable, CUpti_RangeProfiler_Enable_Params, .ctx = context).pRangeProfilerObject;
  const std::unique_ptr<CUpti_RangeProfiler_Object, decltype(&disable)> enabled(profiler, &disable);
  data.resize(WD_PROFILER(cuptiRangeProfilerGetCounterDataSize, CUpti_RangeProfiler_GetCounterDataSize_Params,
                          .pRangeProfilerObject = profiler, .pMetricNames = plan.metrics.data(),
                          .numMetrics = plan.metrics.size(), .maxNumOfRanges = 1, .maxNumRangeTreeNodes = 1)
                  .counterDataSize);
  WD_PROFILER(cuptiRangeProfilerCounterDataImageInitialize, CUpti_RangeProfiler_CounterDataImage_Initialize_Params,
              .pRangeProfilerObject = profiler, .counterDataSize = data.size(), .pCounterData = data.data());
  WD_PROFILER(cuptiRangeProfilerSetConfig, CUpti_RangeProfiler_SetConfig_Params, .pRangeProfilerObject = profiler,
              .configSize = plan.config.size(), .pConfig = plan.config.data(), .counterDataImageSize = data.size(),
              .pCounterDataImage = data.data(), .range = CUPTI_UserRange, .replayMode = CUPTI_UserReplay,
              .maxRangesPerPass = 1, .numNestingLevels = 1, .minNestingLevel = 1, .passIndex = 0,
              .targetNestingLevel = 1);
  for (bool done = false; !done;) {
    reset();
    WD_PROFILER(cuptiRangeProfilerStart, CUpti_RangeProfiler_Start_Params, .pRangeProfilerObject = profiler);
    WD_PROFILER(cuptiRangeProfilerPushRange, CUpti_RangeProfiler_PushRange_Params, .pRangeProfilerObject = profiler,
                .pRangeName = "call");
    launch();
    WD_PROFILER(cuptiRangeProfilerPopRange, CUpti_RangeProfiler_PopRange_Params, .pRangeProfilerObject = profiler);
    done = WD_PROFILER(cuptiRangeProfilerStop, CUpti_RangeProfiler_Stop_Params, .pRangeProfilerObject = profiler)
               .isAllPassSubmitted != 0;
  }
  WD_DRIVER(cuCtxSynchronize);
  WD_PROFILER(cuptiRangeProfilerDecodeData, CUpti_RangeProfiler_DecodeData_Params, .pRangeProfilerObject = profiler);
  return data;
}

}  // namespace

std::string read_counters(const std::function<void()>& reset, const std::function<void()>& launch) {
  static Plan plan;
  const std::vector<std::uint8_t> data = collect(plan, reset, launch);
  std::array<double, kCounters.size()> values{};
  WD_PROFILER(cuptiProfilerHostEvaluateToGpuValues, CUpti_Profiler_Host_EvaluateToGpuValues_Params,
              .pHostObject = plan.host, .pCounterDataImage = data.data(), .counterDataImageSize = data.size(),
              .rangeIndex = 0, .ppMetricNames = plan.metrics.data(), .numMetrics = plan.metrics.size(),
              .pMetricValues = values.data());
  std::string text;
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::array<char, 32> number{};
    std::snprintf(number.data(), number.size(), "%.1f", values[i] * kCounters[i].scale);
    text += std::string(kCounters[i].before) + number.data() + kCounters[i].after;
  }
  return text;
}

}  // namespace wd::forge
#else
std::string wd::forge::read_counters(const std::function<void()>& /*reset*/, const std::function<void()>& /*launch*/) {
  throw std::runtime_error("this warpforge was built with a CUDA toolkit older than 12.6");
}
#endif
